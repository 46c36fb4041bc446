"""Try a run's models on any text."""

from collections.abc import Sequence
from functools import cached_property

import torch

from preftune.compute.device import placement
from preftune.errors import PreftuneError
from preftune.labels.scorers import Scorer, score_groups
from preftune.lm.fitting import Fitter
from preftune.lm.sampling import Sampler
from preftune.reward.classifier import load_scorer
from preftune.reward.model import RewardModel
from preftune.run.opening import Run
from preftune.runner import models

REPLIES_A_ROW = 16


class Bench:
    """Loads each model when it is first needed, and keeps it. Prompts are built as in training."""

    def __init__(self, run: Run, seed: int | None = None) -> None:
        self.run, self.generator = run, torch.Generator()
        self.generator.manual_seed(self.generator.seed() if seed is None else seed)

    @cached_property
    def reference(self) -> Sampler:
        return Sampler.serving(self.run.config, models.untuned(self.run))

    @cached_property
    def policy(self) -> Sampler:
        return Sampler.serving(self.run.config, models.tuned(self.run))

    @cached_property
    def reward(self) -> Scorer:
        settings, where = self.run.config.reward, placement(self.run.config)
        if settings.is_learned:
            return RewardModel.load(models.reward_folder(self.run), where)
        return load_scorer(settings, where.device, self.run.functions.get(settings.function))

    @cached_property
    def fitter(self) -> Fitter:
        return Fitter.load(self.run.config)

    def replies(self, sampler: Sampler, prompts: Sequence[str], count: int) -> list[list[str]]:
        if not all(prompt.strip() for prompt in prompts):
            raise PreftuneError("the prompt is empty")
        fitted, groups = self.fitter.fit(prompts).prompts, [list[str]() for _ in prompts]
        for start in range(0, count, REPLIES_A_ROW):
            drawn = sampler.draw_complete(fitted, min(REPLIES_A_ROW, count - start), self.generator)
            for group, replies in zip(groups, drawn, strict=True):
                group += [reply.text for reply in replies]
        return groups

    def generate(self, prompts: Sequence[str], best_of: int = 1) -> list[str]:
        """The tuned model's reply to each prompt, or the one of `best_of` that the reward likes most."""
        groups = self.replies(self.policy, prompts, best_of)
        if best_of == 1:
            return [reply for (reply,) in groups]
        scored = zip(self.scores(prompts, groups), groups, strict=True)
        return [max(zip(scores, replies, strict=True))[1] for scores, replies in scored]

    def scores(self, prompts: Sequence[str], groups: Sequence[Sequence[str]]) -> list[list[float]]:
        return score_groups(self.reward, self.fitter.fit(prompts).prompts, groups)
