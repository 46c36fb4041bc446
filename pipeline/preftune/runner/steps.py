"""All the stages, in order."""

from contextlib import ExitStack
from typing import Any

from preftune.reward.classifier import load_scorer
from preftune.reward.encoder import SentenceEncoder
from preftune.run.folder import Run
from preftune.run.plan import Plan
from preftune.runner import models
from preftune.runner.people import People
from preftune.stages.evaluate import evaluate
from preftune.stages.label import label
from preftune.stages.ppo import make_accelerator, ppo
from preftune.stages.prompts import prepare_prompts
from preftune.stages.reward import reward
from preftune.stages.warm_start import warm_start


def run_all(run: Run) -> dict[str, Any]:
    """Runs what is out of date, and returns what eval.json holds."""
    with run.locked(), ExitStack() as stack:
        run.store.require_not_halted()
        prepare_prompts(run)
        _check_ahead(run)
        # The app stays open through training, so that people can watch it, halt it, and then judge it.
        people = stack.enter_context(People(run)) if Plan(run).by_people else None
        if people:
            people.open()
        warm_start(run)
        while True:
            if run.config.reward.is_learned:
                label(run, people)
                reward(run)
            ppo(run)
            if not Plan(run).scheduled_round():
                break
        return evaluate(run, people)


def _check_ahead(run: Run) -> None:
    """What only a later stage needs should fail now, not after hours of labeling or training."""
    placement = models.placement(run.config)
    make_accelerator(run)
    for settings in (run.config.labeler, run.config.reward):
        if settings.kind in ("classifier", "function"):
            load_scorer(settings, placement.device)
    if run.config.reward.uses_encoder and not Plan(run).is_current("reward"):
        SentenceEncoder(run.config.reward.encoder, placement)
