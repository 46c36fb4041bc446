"""The whole method in miniature: best-of-4 picks among cart-pole clips become PPO's only reward.

Falling would itself teach balance under any positive reward, so here a fall counts as a time limit,
and tells the agent nothing.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from preftune.ppo.preference import choice_loss
from preftune.toys.agent import network
from preftune.toys.rollouts import Rollout

CANDIDATES = 4
CLIP_STEPS = 8
QUESTIONS_A_ROUND = 32
ROUNDS = 8
ITERATIONS_A_ROUND = 3
FIT_STEPS = 60
LIMITS = torch.tensor([2.4, 0.21])  # of the cart's position and the pole's angle


def steadiest(clips: Tensor) -> Tensor:
    """The scripted labeler: [question, candidate, time, 4] to the clip that is most upright and central."""
    return (clips[..., [0, 2]] / LIMITS).abs().sum((-1, -2)).argmin(1)


class LearnedReward:
    """Asks about fresh clips every few rollouts, refits on all picks, and relabels each rollout."""

    def __init__(self, scale: Tensor, seed: int, labeler: Callable[[Tensor], Tensor] = steadiest) -> None:
        self.scale, self.labeler, self.generator = scale, labeler, torch.Generator().manual_seed(seed)
        self.model = network([len(scale), 32, 1], "relu")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, weight_decay=0.1)
        self.questions = torch.empty(0, CANDIDATES, CLIP_STEPS, len(scale))
        self.best = torch.empty(0, dtype=torch.long)
        self.calls, self.mean, self.spread = 0, 0.0, 1.0

    def __call__(self, rollout: Rollout) -> Rollout:
        reached = rollout.observations[:, 1:]
        if self.calls % ITERATIONS_A_ROUND == 0 and self.calls < ROUNDS * ITERATIONS_A_ROUND:
            self._ask(reached, rollout.real)
            self._fit()
        self.calls += 1
        with torch.no_grad():
            rewards = (self.score(reached) - self.mean) / self.spread
        ended = rollout.terminated | rollout.truncated
        return rollout._replace(rewards=rewards, terminated=torch.zeros_like(ended), truncated=ended)

    def score(self, observations: Tensor) -> Tensor:
        return self.model(observations / self.scale)[..., 0]

    def _ask(self, reached: Tensor, real: Tensor) -> None:
        is_unbroken = real.unfold(1, CLIP_STEPS, 1).all(-1)
        clips = reached.unfold(1, CLIP_STEPS, 1).mT[is_unbroken]
        questions = clips[
            torch.randint(len(clips), (QUESTIONS_A_ROUND, CANDIDATES), generator=self.generator)
        ]
        self.questions = torch.cat([self.questions, questions])
        self.best = torch.cat([self.best, self.labeler(questions)])

    def _fit(self) -> None:
        for _ in range(FIT_STEPS):
            self.optimizer.zero_grad()
            choice_loss(self.score(self.questions).sum(-1), self.best).backward()
            self.optimizer.step()
        scores = self.score(self.questions).detach()
        self.mean, self.spread = float(scores.mean()), float(scores.std())
