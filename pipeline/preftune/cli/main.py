"""The `preftune` command. Stages are imported where they are used, so that help and status start at once."""

import json
import os
import sqlite3
import sys
from pathlib import Path
from typing import Annotated

import typer

from preftune.cli import labels, texts, toys
from preftune.cli.options import Folder
from preftune.console import printable, say
from preftune.data.prompt_sources import require_source
from preftune.errors import PreftuneError, first_line
from preftune.report.summary import describe_status
from preftune.run.folder import Run
from preftune.run.plan import Plan
from preftune.run.recipes import parse_overrides, recipe_names

app = typer.Typer(
    help="Tune a small language model to a person's taste: sample, label, reward, PPO, evaluate.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(toys.app, name="toy")

ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help=f"A TOML file, or a recipe: {', '.join(recipe_names())}.")
]
NewFolder = Annotated[Path, typer.Option("--dir", metavar="RUN", help="The run's folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]
Port = Annotated[int | None, typer.Option(min=0, max=65535, help="The app's port, when people label.")]


@app.command()
def run(config: ConfigName, folder: NewFolder, overrides: Overrides = None) -> None:
    """Run every stage that is out of date. On the same folder again, resume."""
    this = Run.create(config, folder, parse_overrides(overrides or []))
    plan = Plan(this)
    if plan.status()["next"]:
        if not plan.is_current("prompts") and not plan.prompts_are_imported():
            require_source(this.config.prompts.source)
        from preftune.runner.steps import run_all

        run_all(this)
    say(f"Report: {folder / 'report.html'}", "bold")
    _say_next(this)  # picks that came in during training leave work to do


@app.command()
def init(config: ConfigName, folder: NewFolder, overrides: Overrides = None) -> None:
    """Make a run's folder, or change its settings, and run nothing."""
    _say_next(Run.create(config, folder, parse_overrides(overrides or [])))


@app.command()
def sample(folder: Folder) -> None:
    """Sample 4 candidates for each question."""
    this = Run(folder)
    from preftune.stages.sample import sample

    sample(this)
    _say_next(this)


@app.command()
def label(folder: Folder, port: Port = None) -> None:
    """Pick the best candidates. For people, this serves the app until Ctrl-C."""
    this = Run(folder)
    from preftune.stages.label import label, serve

    if Plan(this).by_people:
        serve(this, port)
    else:
        label(this)
    _say_next(this)


@app.command()
def reward(folder: Folder) -> None:
    """Train the reward model on the picks so far."""
    this = Run(folder)
    from preftune.stages.reward import reward

    reward(this)
    _say_next(this)


@app.command()
def ppo(folder: Folder) -> None:
    """Tune the model against the reward, for one round."""
    this = Run(folder)
    from preftune.stages.ppo import ppo

    ppo(this)
    _say_next(this)


@app.command("eval")
def evaluate(folder: Folder, port: Port = None) -> None:
    """Compare the tuned model with the untuned one on held-out prompts."""
    this = Run(folder)
    from preftune.runner.people import People
    from preftune.stages.evaluate import evaluate

    evaluate(this, People(this, port) if Plan(this).by_people else None)
    say(f"Report: {folder / 'report.html'}")


@app.command()
def status(
    folder: Folder, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show where a run stands, and the next command."""
    status = Plan(Run(folder)).status()
    print(json.dumps(status, indent=1) if as_json else printable("\n".join(describe_status(status))))


@app.command()
def unhalt(folder: Folder) -> None:
    """Let a run go on after a labeler has halted it."""
    this = Run(folder)
    this.store.unhalt()
    _say_next(this)


app.command("import")(labels.import_file)
app.command()(labels.export)
app.command()(texts.generate)
app.command()(texts.score)


def _say_next(this: Run) -> None:
    say(describe_status(Plan(this).status())[-1])


def _run_app() -> None:
    """Returns if the command succeeded."""
    try:
        app()
    except SystemExit as end:
        if end.code:
            raise


def main() -> None:
    try:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from preftune.compute.ranks import launch

            launch(_run_app)
        else:
            app()
    except (PreftuneError, OSError, sqlite3.DatabaseError) as error:
        say(f"Error: {first_line(error)}", "red")
        sys.exit(1)
