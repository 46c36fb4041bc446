"""Statistics over the real steps of padded tensors."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def whiten(values: Tensor, mask: Tensor, *, keep_mean: bool = False) -> Tensor:
    """Scale to variance 1 and, unless `keep_mean`, shift to mean 0. Masked steps become 0."""
    mean = masked_mean(values, mask)
    centred = values - mean
    scaled = centred * torch.rsqrt(masked_mean(centred.square(), mask) + 1e-8)
    return (scaled + mean if keep_mean else scaled).where(mask, 0)
