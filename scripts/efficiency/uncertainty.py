"""Two uses of the head's posterior: choosing which questions to ask, and a penalty on unsure rewards."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from preftune.config import CANDIDATES
from preftune.reward.head import Questions, estimate_prior, fit_weights
from preftune.reward.model import RewardModel

FIRST, STEP, POOL = 20, 10, 4  # random questions first, then the best STEP of each POOL * STEP


class Posterior:
    """Laplace's approximation, in units of the prior's widths."""

    def __init__(self, questions: Questions) -> None:
        self.prior = estimate_prior(questions)
        self.weight = fit_weights(questions, self.prior)
        self.evidence = self.information(questions).flatten(0, 1)
        self.factor = torch.linalg.cholesky(self.evidence @ self.evidence.T + torch.eye(len(self.evidence)))

    def information(self, questions: Questions) -> Tensor:
        """[question, candidate, D]: a square root of each question's Fisher information."""
        shares = questions.scores(self.weight).softmax(1)[..., None]
        features = self.prior.scaled(questions.features[questions.rows].float()).unflatten(
            0, (-1, CANDIDATES)
        )
        return shares.sqrt() * (features - (shares * features).sum(1, keepdim=True))

    def variance(self, rows: Tensor) -> Tensor:
        known = torch.linalg.solve_triangular(self.factor, self.evidence @ rows.T, upper=False)
        return rows.square().sum(1) - known.square().sum(0)


def choose_actively(questions: Questions, count: int) -> Questions:
    """Asks where the posterior is least sure of the pick. Each step looks at new prompts."""
    numbers = torch.arange(len(questions.best))
    asked = numbers < FIRST
    for pool in numbers[FIRST:].split(POOL * STEP)[: (count - FIRST) // STEP]:
        posterior = Posterior(questions.where(asked))
        rows = posterior.information(questions.where(torch.isin(numbers, pool))).flatten(0, 1)
        asked[pool[posterior.variance(rows).view(-1, CANDIDATES).sum(1).topk(STEP).indices]] = True
    return questions.where(asked)


@dataclass
class Cautious:
    """The head's score, less one posterior standard deviation of its lead over an average reply."""

    model: RewardModel
    posterior: Posterior
    average: Tensor

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str], replies: Sequence[str]) -> list[float]:
        features = self.model.features(prompts, replies).cpu() - self.average
        doubt = self.posterior.variance(self.posterior.prior.scaled(features)).clamp(min=0).sqrt()
        return (features @ self.posterior.weight - doubt).tolist()
