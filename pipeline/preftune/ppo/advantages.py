"""Generalised advantage estimation (Schulman et al. 2015) and a baseline from sibling episodes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Estimates(NamedTuple):
    advantages: Tensor
    returns: Tensor


class Transitions(NamedTuple):
    """Where each step led, for rows that hold several episodes or stop in the middle of one."""

    next_values: Tensor  # at an episode's end: of its final state, not of the state after the reset
    terminated: Tensor  # a true end: nothing follows
    truncated: Tensor  # a time limit: the final state's value stands for what would have followed


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    *,
    gamma: float,
    lam: float,
    transitions: Transitions | None = None,
) -> Estimates:
    """Without `transitions`, each row is one episode that ends at its last real step."""
    values = values.where(mask, 0)
    if transitions is None:
        next_values, continues = pad(values[..., 1:], (0, 1)), mask
    else:
        next_values = transitions.next_values.where(~transitions.terminated, 0)
        continues = mask & ~(transitions.terminated | transitions.truncated)
    surprises = (rewards + gamma * next_values - values).where(mask, 0)
    advantages = discounted_sums(surprises, continues * (gamma * lam))
    return Estimates(advantages, advantages + values)


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """`sums[t] = terms[t] + discounts[t] * sums[t + 1]` along the last axis."""
    sums = [torch.zeros_like(terms[..., 0])]
    for term, discount in zip(terms.unbind(-1)[::-1], discounts.unbind(-1)[::-1], strict=True):
        sums.append(torch.addcmul(term, discount, sums[-1]))
    return torch.stack(sums[:0:-1], dim=-1)


def subtract_siblings(advantages: Tensor, mask: Tensor) -> Tensor:
    """Centre each step on the other episodes from the same start: shapes are [start, sibling, time].

    Leaving an episode out of its own baseline keeps the policy gradient unbiased.
    """
    advantages = advantages.where(mask, 0)
    others = advantages.sum(1, keepdim=True) - advantages
    other_count = mask.sum(1, keepdim=True) - mask.long()
    return (advantages - others / other_count.clamp(min=1)).where(mask, 0)
