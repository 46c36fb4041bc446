"""`preftune run`, `app`, `init`, `status`, `estimate`, and a command for each stage."""

import json
from pathlib import Path
from typing import Annotated

import typer

from preftune.cli.options import AsJson, Folder, Port, say_next
from preftune.console import printable, say
from preftune.run.recipes import parse_overrides, recipe_names
lazy from preftune.report.summary import describe_estimate, describe_other_instructions, describe_status
lazy from preftune.run.opening import Run
lazy from preftune.runner.app.hosting import host_folder, host_labeling, host_run
lazy from preftune.runner.commands import estimate, run_all, run_stage

app = typer.Typer()

ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help=f"A TOML file, or a recipe: {', '.join(recipe_names())}.")
]
NewFolder = Annotated[Path, typer.Option("--dir", metavar="RUN", help="The run's folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]


@app.command()
def run(config: ConfigName, folder: NewFolder, overrides: Overrides = None) -> None:
    """Run every stage that is out of date. On the same folder again, resume."""
    this = Run.create(config, folder, parse_overrides(overrides or []))
    (host_run if this.config.labeler.kind == "human" and this.status().next else run_all)(this)
    say(f"Report: {folder / 'report.html'}", "bold")
    say_next(this)  # picks that came in during training leave work to do


@app.command("app")
def open_app(
    folder: Annotated[Path, typer.Argument(help="A folder of runs, or one run.")] = Path("runs"),
    port: Port = None,
    overrides: Overrides = None,
) -> None:
    """Do the whole job in the browser: start a run or open one. --set applies to the app and new runs."""
    host_folder(folder, parse_overrides(overrides or []), port)


@app.command()
def init(config: ConfigName, folder: NewFolder, overrides: Overrides = None) -> None:
    """Make a run's folder, or change its settings, and run nothing."""
    now = Run.create(config, folder, parse_overrides(overrides or [])).status()
    for stage, reason in now.reasons.items() if now.version or now.labels else ():
        say(f"Will run {stage}: {reason}")
    if now.other_instructions:
        say(describe_other_instructions(now.other_instructions, now.mixes_instructions))
    say(describe_status(now)[-1])


@app.command()
def sample(folder: Folder) -> None:
    """Sample 4 candidates for each question."""
    _stage(folder, "sample")


@app.command()
def label(folder: Folder, port: Port = None) -> None:
    """Pick the best candidates. For people, this serves the app until Ctrl-C."""
    if (this := Run(folder)).config.labeler.kind == "human":
        host_labeling(this, port)
    else:
        run_stage(this, "label")
    say_next(this)


@app.command()
def reward(folder: Folder) -> None:
    """Train the reward model on the picks so far."""
    _stage(folder, "reward")


@app.command()
def ppo(folder: Folder) -> None:
    """Tune the model against the reward, for one round."""
    _stage(folder, "ppo")


@app.command("eval")
def evaluate(folder: Folder, port: Port = None) -> None:
    """Compare the tuned model with the untuned one on held-out prompts."""
    run_stage(Run(folder), "eval", port)
    say(f"Report: {folder / 'report.html'}")


@app.command()
def status(folder: Folder, as_json: AsJson = False) -> None:
    """Show where a run stands, why any stage is out of date, and the next command."""
    now = Run(folder).status()
    print(json.dumps(now.model_dump(), indent=1) if as_json else printable("\n".join(describe_status(now))))


@app.command("estimate")
def show_estimate(folder: Folder, as_json: AsJson = False) -> None:
    """Show the time, memory and disk that each remaining stage will take on this machine."""
    costs = estimate(Run(folder))
    print(json.dumps(costs.model_dump(), indent=1) if as_json else "\n".join(describe_estimate(costs)))


@app.command()
def unhalt(folder: Folder) -> None:
    """Let a run go on after a labeler has halted it."""
    (this := Run(folder)).store.unhalt()
    say_next(this)


def _stage(folder: Path, name: str) -> None:
    run_stage(this := Run(folder), name)
    say_next(this)
