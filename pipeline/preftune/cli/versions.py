"""`preftune versions`, `compare`, `restore`, `finish` and `prune`."""

import json
from typing import Annotated

import typer

from preftune.cli.options import AsJson, Folder, Port, say_next
from preftune.console import printable, say
from preftune.errors import PreftuneError
lazy from preftune.report.summary import describe_comparison, describe_versions
lazy from preftune.run.opening import Run
lazy from preftune.runner import commands, comparing

app = typer.Typer()
MODEL_HELP = "A version's number, `untuned`, or a model's folder."


@app.command()
def versions(folder: Folder, as_json: AsJson = False) -> None:
    """List every tuned model that the run has made. * marks the one in policy/."""
    kept = Run(folder).versions()
    listed = json.dumps([version.model_dump() for version in kept], indent=1)
    print(listed if as_json else printable("\n".join(describe_versions(kept))))


@app.command()
def compare(
    folder: Folder,
    first: Annotated[str, typer.Argument(metavar="A", help=MODEL_HELP)],
    second: Annotated[str, typer.Argument(metavar="B", help=MODEL_HELP)],
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Have the run's labeler judge two models, blind, on the held-out prompts."""
    result = comparing.compare(Run(folder), first, second, port)
    first, second = (f"version {name}" if name.isdecimal() else name for name in (first, second))
    print(
        result.model_dump_json(indent=1) if as_json else printable(describe_comparison(first, second, result))
    )


@app.command()
def restore(folder: Folder, number: Annotated[int, typer.Argument(metavar="N", help="The version.")]) -> None:
    """Put a version back in policy/, with its settings and results."""
    commands.restore(run := Run(folder), number)
    say_next(run)


@app.command()
def finish(folder: Folder) -> None:
    """End tuning at the last checkpoint, and export that."""
    commands.finish(run := Run(folder))
    say_next(run)


@app.command()
def prune(
    folder: Folder,
    numbers: Annotated[list[int] | None, typer.Argument(metavar="[N]...", help="The versions.")] = None,
    keep: Annotated[int | None, typer.Option(min=0, help="Instead, all but this many of the newest.")] = None,
) -> None:
    """Delete versions for good. The one in policy/ always stays."""
    run = Run(folder)
    if bool(numbers) == (keep is not None):
        raise PreftuneError("give either the versions to delete or --keep")
    doomed = numbers or [version.number for version in run.versions()[::-1][keep:] if not version.is_current]
    freed = run.prune(doomed)
    say(f"Deleted {len({*doomed})} versions, which frees {freed / 1e6:.1f} MB")
