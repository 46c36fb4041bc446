"""Arguments that several commands take, and the line that most of them end on."""

from pathlib import Path
from typing import Annotated

import typer

from preftune.console import say
lazy from preftune.report.summary import describe_status
lazy from preftune.run.opening import Run

Folder = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Port = Annotated[int | None, typer.Option(min=0, max=65535, help="The app's port, when people label.")]


def say_next(run: Run) -> None:
    say(describe_status(run.status())[-1])
