"""Gathers the commands, and turns an error into one line and an exit status."""

import gc
import os
import sqlite3
import sys

import typer

from preftune.cli import labels, stages, texts, toys, versions
from preftune.console import say
from preftune.errors import PreftuneError, first_line
lazy from preftune.compute.ranks import launch

COLLECT_AFTER = 50_000  # new objects. At Python's own 2,000, collecting is a sixth of the imports' time

app = typer.Typer(
    help="Tune a small language model to a person's taste: sample, label, reward, PPO, evaluate.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for group in (stages, versions, labels, texts):
    app.add_typer(group.app)
app.add_typer(toys.app, name="toy")


def _run_app() -> None:
    """Returns if the command succeeded."""
    try:
        app()
    except SystemExit as end:
        if end.code:
            raise


def main() -> None:
    gc.set_threshold(COLLECT_AFTER)
    try:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            launch(_run_app)
        else:
            app()
    except (PreftuneError, OSError, sqlite3.DatabaseError) as error:
        say(f"Error: {first_line(error)}", "red")
        sys.exit(1)
