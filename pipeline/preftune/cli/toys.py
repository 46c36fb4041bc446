"""The `preftune toy` commands."""

from pathlib import Path
from typing import Annotated

import typer
lazy import torch

from preftune.console import say
from preftune.data.files import RUN_MARK
from preftune.errors import PreftuneError
lazy from preftune.toys import tasks
lazy from preftune.toys.compare import compare_masking
lazy from preftune.toys.outputs import run_task

app = typer.Typer(help="Small tasks that train on the same PPO core.", no_args_is_help=True)

Seed = Annotated[int, typer.Option(min=0, max=2**31)]
Folder = Annotated[Path | None, typer.Option("--dir", help="Where results go. By default, under runs/.")]


@app.command()
def cartpole(
    seed: Seed = 0,
    folder: Folder = None,
    reinforce: Annotated[bool, typer.Option("--reinforce", help="The textbook baseline instead.")] = False,
    preferences: Annotated[bool, typer.Option("--preferences", help="Learn from picks among clips.")] = False,
) -> None:
    """Balance a pole on a cart."""
    if reinforce and preferences:
        raise PreftuneError("choose one of --reinforce and --preferences")
    folder = _prepare(folder, "cartpole", reinforce=reinforce, preferences=preferences)

    task = tasks.cartpole(seed, "reinforce" if reinforce else "preferences" if preferences else "ppo")
    _run(task, seed, folder, "")


@app.command()
def lane(
    seed: Seed = 0,
    folder: Folder = None,
    traffic: Annotated[bool, typer.Option("--traffic", help="The harder road, with other cars.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Also plot masked against plain PPO.")] = False,
    seeds: Annotated[int, typer.Option(min=2, max=100, help="How many seeds to compare over.")] = 5,
) -> None:
    """Keep the centre lane at speed, with illegal moves masked."""
    folder = _prepare(folder, "lane", traffic=traffic)

    if compare:
        for name, result in compare_masking(range(seed, seed + seeds), traffic, folder).items():
            line = "{name}: {percent_of_optimum:.1f}% ± {percent_of_optimum_margin:.1f} of the optimum, "
            line += "{illegal_actions:.0f} ± {illegal_actions_margin:.0f} illegal actions in training"
            print(line.format(name=name, **result))
    details = "; {share_of_optimum:.1%} of the optimum in expectation; {illegal_actions} illegal actions"
    _run(tasks.lane(seed, traffic=traffic), seed, folder, details)


def _prepare(folder: Path | None, name: str, **variants: bool) -> Path:
    folder = folder or Path("runs", "-".join([name, *(key for key in variants if variants[key])]))
    if (folder / RUN_MARK).exists():
        raise PreftuneError(f"{folder} holds a language model's run: choose another folder")
    for file in ("policy.safetensors", "eval.json", "curve.png"):
        if (folder / file).exists() and not (folder / "agent.gif").exists():
            raise PreftuneError(f"{folder} is no toy's, and its {file} is in the way: choose another folder")

    torch.set_num_threads(1)  # the networks are so small that a second thread only adds waiting
    return folder


def _run(task: tasks.Task, seed: int, folder: Path, details: str) -> None:

    result = run_task(task, seed, folder)
    say(
        f"Trained for {result['training_steps']} steps. Saved the policy, curve.png and agent.gif in {folder}"
    )
    print(f"Greedy mean return {{mean_return:.1f}} on {{episodes}} fresh episodes{details}".format(**result))
