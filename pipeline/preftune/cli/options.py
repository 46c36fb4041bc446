"""The commands other than the stages', which `preftune.cli.main` gathers."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]
