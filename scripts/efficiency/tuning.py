"""Short PPO runs on the sentiment questions, watched through the true reward."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from questions import judge, load_questions
from torch import Tensor
from uncertainty import Posterior

from preftune import Bench
from preftune.compute.device import placement
from preftune.compute.seeding import seeded
from preftune.labels.scorers import Scorer, score_groups
from preftune.labels.store import Pick
from preftune.lm.divergence import mean_kl
from preftune.lm.model import LanguageModel
from preftune.reward.head import Questions
from preftune.reward.model import RewardModel
from preftune.reward.normalising import Samples, normalise
from preftune.reward.training import frozen_features
from preftune.tuning.tuner import Tuner

POLICY_SAMPLES = 6


class Tuning:
    def __init__(self, folder: Path, prompts: int) -> None:
        self.run, self.train, _ = load_questions(folder)
        self.prompts = self.run.prompts.held_out[:prompts]
        self.reference, self.judge = Bench(self.run).reference, judge(self.run)
        self.usual = Samples([q.prompt for q in self.train[:64]], [q.candidates for q in self.train[:64]])

    def judged(self, replies: list[list[str]]) -> Tensor:
        return torch.tensor(score_groups(self.judge, self.prompts, replies))

    def head(self, picks: list[Pick]) -> tuple[RewardModel, Posterior, Tensor]:
        """A fitted head, its posterior, and the mean of the features that it was fitted to."""
        config = self.run.config
        model = RewardModel.untrained(config.model, config.reward, placement(config), seeded(0), False)
        features = frozen_features(model, picks)
        posterior = Posterior(Questions.of(features, picks, model.views))
        model.head.weight.data.copy_(posterior.weight)
        return model, posterior, features.mean(0)

    def steps(self, reward: Scorer, settings: dict[str, Any], seed: int = 0) -> Iterator[Tuner]:
        """The tuner after each iteration."""
        ppo = self.run.config.ppo.model_copy(update=settings)
        config = self.run.config.model_copy(update={"ppo": ppo, "seed": seed})
        policy = LanguageModel.of(config, trainable=True)
        tuner = Tuner(policy, normalise(reward, self.usual), self.run.prompts.train, config)
        while not tuner.is_finished:
            tuner.iterate()
            yield tuner

    def measure(self, tuner: Tuner) -> tuple[float, float]:
        """The KL and the mean true reward, on held-out prompts."""
        drawn = tuner.sampler.draw(self.prompts, POLICY_SAMPLES, seeded("check"))
        score = self.judged([[reply.text for reply in group] for group in drawn]).mean()
        return mean_kl(tuner.sampler, self.reference, self.prompts, drawn), float(score)
