"""A linear head on frozen features, for few labels.

The features are several views of a reply, end to end. Each view's weights have a Gaussian prior, whose
width is estimated from the picks, so the views that say little about this taste are all but ignored.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from preftune.compute import ranks
from preftune.lm.narrow import widened_product
from preftune.ppo.preference import choice_loss
from preftune.reward.lessons import Lesson
from preftune.reward.model import Views
from preftune.reward.validation import CURVE_SHARES, by_question, candidate_counts, centred, winners

USUAL_VARIANCE = 0.05  # of a view's part in the picks, as a share of their noise
USUAL_WEIGHT = 0.02  # how far that guess counts, in degrees of freedom
LEAST_NOISE = 0.05  # or picks that are easy to fit would switch the prior off; pure noise has 0.25
EVIDENCE_STEPS = 5
BLOCKS, BLOCK_CANDIDATES = 8, 1024  # estimating the widths takes time cubic in a block's size
EXACT_BYTES = 1 << 27
LOGIT_VARIANCE = 3.0  # from that share to the variance of the view's part in the score


class Questions(NamedTuple):
    features: Tensor  # [row, D], centred within each question; in bf16 past `EXACT_BYTES`
    rows: Tensor  # [candidate]: a large part of the questions shares the features of all
    counts: Tensor  # [question]
    best: Tensor  # [question]
    views: Views

    @classmethod
    def of(cls, features: Tensor, picks: Sequence[Lesson], views: Views) -> Self:
        return cls.of_centred(centred(features, candidate_counts(picks)), picks, views)

    @classmethod
    def of_centred(cls, features: Tensor, picks: Sequence[Lesson], views: Views) -> Self:
        return cls(features, torch.arange(len(features)), candidate_counts(picks), winners(picks), views)

    def where(self, chosen: Tensor) -> "Questions":
        features, rows = self.features, self.rows[chosen.repeat_interleave(self.counts)]
        if feature_dtype(len(rows), self.views) == torch.float32:
            features, rows = features[rows].float(), torch.arange(len(rows))
        return Questions(features, rows, self.counts[chosen], self.best[chosen], self.views)

    def picked(self) -> Tensor:
        """[candidate]: 1 for a winner and 0 for the others, centred."""
        places = self.counts.cumsum(0) - self.counts + self.best
        return centred(torch.zeros(len(self.rows)).index_fill(0, places, 1), self.counts)

    def products(self, weight: Tensor) -> Tensor:
        """[candidate], on the CPU. The features stay where they were made."""
        weight, is_exact = weight.to(self.features.device), self.features.dtype == torch.float32
        values = self.features @ weight if is_exact else widened_product(weight[None], self.features)[0]
        return values.cpu()[self.rows]

    def scores(self, weight: Tensor) -> Tensor:
        return by_question(self.products(weight), self.counts)


def feature_dtype(rows: int, views: Views) -> torch.dtype:
    return torch.float32 if 4 * rows * sum(views.sizes) <= EXACT_BYTES else torch.bfloat16


class Prior(NamedTuple):
    """A map under which the weights are standard normal."""

    widths: Tensor  # [D]
    mixer: Tensor  # symmetric, for the last features

    def weights(self, unit: Tensor) -> Tensor:
        return self._mixed(unit * self.widths)

    def scaled(self, features: Tensor) -> Tensor:
        """Such that `scaled(features) @ unit` is `features @ weights(unit)`."""
        return self._mixed(features) * self.widths

    def _mixed(self, values: Tensor) -> Tensor:
        plain, last = values.split([len(self.widths) - len(self.mixer), len(self.mixer)], dim=-1)
        return torch.cat([plain, last @ self.mixer], dim=-1)


def fit_weights(questions: Questions, prior: Prior | None = None) -> Tensor:
    """The most probable weights under the softmax loss."""
    prior = prior or estimate_prior(questions)
    unit = torch.zeros_like(prior.widths, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [unit], max_iter=60, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = choice_loss(questions.scores(prior.weights(unit)), questions.best)
        loss = loss + unit.square().sum() / 2 / len(questions.best)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return ranks.gathered(prior.weights(unit.detach()))[0]


def estimate_prior(questions: Questions) -> Prior:
    stride, numbers = math.ceil(len(questions.rows) / BLOCK_CANDIDATES), torch.arange(len(questions.best))
    blocks = [
        questions.where(numbers % stride == start) for start in range(min(stride, len(numbers), BLOCKS))
    ]
    features = torch.cat([block.features[block.rows].float().cpu() for block in blocks])
    sizes, meaning = questions.views
    # A taste is likelier to lie along the directions in which the replies' meanings differ most.
    meanings = features[:, sum(sizes) - meaning :]
    energies, directions = torch.linalg.eigh(meanings.T @ meanings / len(meanings))
    prior = Prior(torch.ones(sum(sizes)), directions * energies.clamp(min=0).sqrt() @ directions.T)
    # Loud features are turned down, but quiet ones are not turned up: on few texts they may be accidents.
    mixed = prior.scaled(features)
    spreads = mixed.square().mean(0).sqrt().split(sizes)
    prior.widths.div_(torch.cat([s.maximum(s.mean()).clamp(min=1e-6) * len(s) ** 0.5 for s in spreads]))
    scaled = (mixed * prior.widths).split([len(block.rows) for block in blocks])
    variances = _view_variances([b._replace(features=part) for b, part in zip(blocks, scaled, strict=True)])
    prior.widths.mul_((LOGIT_VARIANCE * variances).sqrt().repeat_interleave(torch.tensor(sizes)))
    return prior


def _view_variances(blocks: list[Questions]) -> Tensor:
    """MacKay's evidence updates on a least-squares fit of the picks, taking the blocks as independent."""
    kernels = [
        torch.stack([view @ view.T for view in b.features.split(b.views.sizes, dim=1)]) for b in blocks
    ]
    targets = [block.picked() for block in blocks]
    choices = sum(int((block.counts - 1).sum()) for block in blocks)
    variances = torch.full((len(kernels[0]),), USUAL_VARIANCE)
    for _ in range(EVIDENCE_STEPS):
        noise, explained, freedom = torch.zeros(3, len(variances))
        for kernel, picked in zip(kernels, targets, strict=True):
            covariance = torch.tensordot(variances, kernel, 1) + torch.eye(len(picked))
            inverse = torch.linalg.cholesky(covariance).cholesky_inverse()
            residuals = inverse @ picked
            noise += picked @ residuals / choices
            explained += variances.square() * (kernel @ residuals @ residuals)
            freedom += variances * (kernel.flatten(1) @ inverse.flatten())
        explained /= noise.clamp(min=LEAST_NOISE)
        variances = (explained + USUAL_WEIGHT * USUAL_VARIANCE) / (freedom + USUAL_WEIGHT)
    return variances


def growing_fits(
    questions: Questions, allowed: Tensor, generator: torch.Generator
) -> Iterator[tuple[int, Tensor]]:
    """Weights fitted to more and more of the allowed questions, each with their count."""
    order = torch.randperm(len(allowed), generator=generator)
    order = order[allowed[order]]
    for share in CURVE_SHARES:
        used = order[: math.ceil(share * len(order))]
        yield len(used), fit_weights(questions.where(torch.zeros_like(allowed).index_fill(0, used, True)))


def cross_validate(
    questions: Questions, folds: Tensor, generator: torch.Generator
) -> list[tuple[int, Tensor]]:
    """Every question's scores from a head that never saw its fold, for growing numbers of picks."""
    scores, sizes = torch.empty(len(CURVE_SHARES), len(questions.rows)), torch.zeros(len(CURVE_SHARES))
    for fold in folds.unique():
        held = (folds == fold).repeat_interleave(questions.counts)
        for point, (size, weight) in enumerate(growing_fits(questions, folds != fold, generator)):
            scores[point, held] = questions.products(weight)[held]
            sizes[point] += size / len(folds.unique())
    return [(round(float(n)), by_question(s, questions.counts)) for n, s in zip(sizes, scores, strict=True)]
