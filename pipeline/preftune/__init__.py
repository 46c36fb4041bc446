"""Tune a small language model to a person's taste: sample, label, learn a reward, tune with PPO, evaluate."""

__lazy_modules__ = [  # a name's module is imported when the name is first used
    *("preftune.errors", "preftune.labels.formats.ballot", "preftune.results", "preftune.reward.model"),
    *("preftune.run.opening", "preftune.runner.commands", "preftune.runner.picks", "preftune.runner.trying"),
]

from preftune.errors import PreftuneError
from preftune.labels.formats.ballot import Columns
from preftune.results import Evaluation, Status, Version
from preftune.reward.model import RewardModel
from preftune.run.opening import Run
from preftune.runner.commands import finish, restore, run_all, run_stage
from preftune.runner.picks import export_picks, import_picks
from preftune.runner.trying import Bench

__all__ = [
    "Bench",
    "Columns",
    "Evaluation",
    "PreftuneError",
    "RewardModel",
    "Run",
    "Status",
    "Version",
    "export_picks",
    "finish",
    "import_picks",
    "restore",
    "run_all",
    "run_stage",
]
