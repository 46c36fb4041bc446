"""A run's models, checked against its records before they are loaded."""

from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.errors import PreftuneError
from preftune.lm.base import Source
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.run.state import Record, TuningRecord

ADAPTER = "adapter_config.json"


def reference(run: Run, config: Config | None = None) -> Source:
    """ρ: the warm start's result, or else the model as it was given."""
    config, record = config or run.config, run.state.records.warm_start
    if not (config.warm_start.epochs and record):
        return Source(config.model)
    folder = _intact(run, record, "warm", "sample")
    return Source(config.model, folder) if f"warm/{ADAPTER}" in record.files else Source(str(folder))


def untuned(run: Run) -> Source:
    """The model before it has learned from any answer. A warm start on references alone is part of it."""
    record = run.state.records.warm_start
    return Source(run.config.model) if record and record.result.taught else reference(run)


def tuned(run: Run) -> Source:
    """The adapter on the shared base, where that is sure to be the model in policy/."""
    record = run.state.records.ppo
    folder = _intact(run, record, "policy", "ppo")
    if record and f"adapter/{ADAPTER}" in record.files and Plan(run).progress:
        return Source(reference(run).name, folder.with_name("adapter"))
    return Source(str(folder))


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
