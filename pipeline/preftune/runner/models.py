"""A run's models, checked against its records before they are loaded."""

from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.errors import PreftuneError
from preftune.run.opening import Run
from preftune.run.state import Record, TuningRecord


def untuned(run: Run, config: Config | None = None) -> Config:
    """The config, with `model` naming ρ: after a warm start, that is its result."""
    config = config or run.config
    if not config.warm_start.epochs:
        return config
    record = run.state.records.warm_start
    return config.model_copy(update={"model": str(_intact(run, record, "warm", "sample"))})


def policy_folder(run: Run) -> Path:
    record = run.state.records.ppo
    return _intact(run, record, "policy", "ppo")


def reward_folder(run: Run) -> Path:
    record = run.state.records.reward
    return _intact(run, record, "reward", "reward")


def _intact(run: Run, record: Record[Any] | TuningRecord | None, folder: str, command: str) -> Path:
    title = {"warm": "warm start", "policy": "tuned model", "reward": "reward model"}[folder]
    if not record:
        raise PreftuneError(f"there is no {title} yet: run `preftune {command} {run.folder}`")
    if damaged := run.damaged(record.files):
        raise PreftuneError(
            f"{run.folder / damaged[0]} is damaged or gone: `preftune {command} {run.folder}` makes it again"
        )
    return run.folder.resolve() / folder
