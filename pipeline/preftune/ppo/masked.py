"""Statistics over the real steps of padded tensors."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """To mean 0 and variance 1. Masked steps become 0."""
    return rescale(values - masked_mean(values, mask), mask)


def rescale(values: Tensor, mask: Tensor) -> Tensor:
    """To variance 1, by a factor alone. A shift of every step's reward would reward or punish length."""
    variance = masked_mean((values - masked_mean(values, mask)).square(), mask)
    return (values * torch.rsqrt(variance + 1e-8)).where(mask, 0)
