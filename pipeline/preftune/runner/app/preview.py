"""A look at a new run before anyone spends time on it: a few samples, and how long it will take."""

import time
from collections.abc import Callable

from preftune.config import CANDIDATES, Config
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune_ui.project import Preview

QUESTIONS = 4
PACE = "seconds a reply"
EPISODE_COST = 3  # in sampled replies: an episode is also scored and learned from


def sample_preview(run: Run, ask: Callable[[int], None]) -> None:
    """Its questions are the first that the person will be asked."""
    start = time.monotonic()
    ask(QUESTIONS)
    run.store.remember(PACE, str((time.monotonic() - start) / (QUESTIONS * CANDIDATES)))


def read_preview(run: Run) -> Preview | None:
    questions = list(run.store.open_questions(Plan(run).origin, QUESTIONS).values())
    if not (questions and (pace := run.store.recall(PACE))):
        return None
    split = run.prompts
    seconds = float(pace) * _replies_after_labeling(run.config)
    return Preview(questions, len(split.train), len(split.held_out), seconds)


def _replies_after_labeling(config: Config) -> float:
    """The work of training and evaluation, as the count of sampled replies that would take as long."""
    reward = CANDIDATES * config.labels.total + config.reward.norm_samples
    evaluation = 2 * (config.eval.prompts * config.eval.samples + config.eval.comparisons)
    return reward + EPISODE_COST * config.ppo.episodes + evaluation
