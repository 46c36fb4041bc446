"""The one PPO update loop. Language models and toy agents both run it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from preftune.compute import ranks
from preftune.compute.device import sent
from preftune.compute.optimizer import MasterAdam
from preftune.ppo.losses import policy_loss, value_loss


class Experience(NamedTuple):
    """What the policy did. The first axis counts rows, which minibatches keep whole."""

    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    mask: Tensor


class Prediction(NamedTuple):
    """The current policy's view of some rows of an `Experience`, in the same shape."""

    logprobs: Tensor
    values: Tensor
    entropy: Tensor | None = None


@dataclass(frozen=True)
class UpdateSettings:
    epochs: int = 4
    minibatches: int = 1
    microbatch_rows: int | None = None  # bounds memory and leaves the gradient as it is
    clip: float = 0.2
    value_clip: float | None = 0.2
    value_weight: float = 0.1
    entropy_weight: float = 0.0


class UpdateStats(NamedTuple):
    """Means over the optimiser steps of one update."""

    policy_loss: float
    value_loss: float
    clip_fraction: float
    step_kl: float  # from the policy that gathered the experience
    grad_norm: float


def update(
    predict: Callable[[Tensor], Prediction],
    experience: Experience,
    optimizer: MasterAdam,
    settings: UpdateSettings,
    generator: torch.Generator,
) -> UpdateStats:
    """Train on `experience`. `predict` maps row numbers to the policy's current outputs there."""
    row_count, size, device = len(experience.mask), settings.microbatch_rows, experience.mask.device
    totals, norms = experience.advantages.new_zeros(4), []
    for _ in range(settings.epochs):
        order = torch.randperm(row_count, generator=generator)
        for minibatch in order.tensor_split(min(settings.minibatches, row_count)):
            step_count = experience.mask[sent(minibatch, device)].sum().clamp(min=1)
            # Sorting keeps the caller's order, in which it may have put rows of like size together.
            for rows in microbatches(ranks.share(minibatch.sort().values), size):
                places = sent(rows, device)
                old = Experience(*(field[places] for field in experience))
                loss, measured = _summed_loss(predict(rows), old, settings)
                optimizer.backward(loss / step_count)
                totals += measured / step_count
            norms.append(optimizer.step())
    ranks.add_up(totals)
    return UpdateStats._make([*(totals / len(norms)).tolist(), sum(norms) / len(norms)])


def microbatches(rows: Tensor, size: int | None) -> tuple[Tensor, ...]:
    """As few as `size` allows, and as even as can be."""
    return rows.tensor_split(math.ceil(len(rows) / (size or len(rows)))) if len(rows) else ()


def _summed_loss(new: Prediction, old: Experience, settings: UpdateSettings) -> tuple[Tensor, Tensor]:
    # Masking the inputs, not the losses, keeps NaN in the padding out of the gradient too.
    def real(values: Tensor) -> Tensor:
        return values.where(old.mask, 0)

    log_ratio = real(new.logprobs - old.logprobs)
    ratio = log_ratio.exp()
    policy = policy_loss(ratio, real(old.advantages), settings.clip).sum()
    value = value_loss(real(new.values), real(old.values), real(old.returns), settings.value_clip).sum()
    loss = policy + settings.value_weight * value
    if settings.entropy_weight:
        assert new.entropy is not None, "an entropy bonus needs the policy's entropy"
        loss = loss - settings.entropy_weight * real(new.entropy).sum()
    with torch.no_grad():
        change = ratio - 1
        clipped = (change.abs() > settings.clip).sum()
        return loss, torch.stack([policy, value, clipped, (change - log_ratio).sum()])
