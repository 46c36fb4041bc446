"""Tune a small language model to a person's taste: sample, label, learn a reward, tune with PPO, evaluate."""

__lazy_modules__ = [  # a name's module is imported when the name is first used
    *("preftune.errors", "preftune.labels.formats.ballot", "preftune.results", "preftune.reward.model"),
    *("preftune.run.opening", "preftune.runner.commands", "preftune.runner.picks", "preftune.runner.trying"),
    "preftune.runner.comparing",
]

import os

from preftune.errors import PreftuneError
from preftune.labels.formats.ballot import Columns
from preftune.results import Comparison, Estimate, Evaluation, Status, Version
from preftune.reward.model import RewardModel
from preftune.run.opening import Run
from preftune.runner.commands import estimate, finish, restore, run_all, run_stage
from preftune.runner.comparing import compare
from preftune.runner.picks import export_picks, export_questions, import_picks
from preftune.runner.trying import Bench

# PyTorch reads this at its first allocation. Huge pages make `return_freed_memory` cost no time.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# Read when PyTorch loads. A thread that spins holds up the rest whenever another program takes a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

__all__ = [
    "Bench",
    "Columns",
    "Comparison",
    "Estimate",
    "Evaluation",
    "PreftuneError",
    "RewardModel",
    "Run",
    "Status",
    "Version",
    "compare",
    "estimate",
    "export_picks",
    "export_questions",
    "finish",
    "import_picks",
    "restore",
    "run_all",
    "run_stage",
]
