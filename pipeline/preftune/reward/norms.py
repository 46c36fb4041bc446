"""What the accepted replies are like. Past that, more of the same must earn nothing."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, Self

import torch
from torch import Tensor

LONG_SHARE = 0.1  # of the accepted replies, that count as long


class Norms(NamedTuple):
    nearness: float = 1  # the usual cosine of a reply to its prompt. One that only echoes it would have more
    length: int = 0  # in characters; 0 is no limit

    @classmethod
    def of(cls, replies: Sequence[str], nearness: Sequence[float]) -> Self:
        lengths = sorted(map(len, replies), reverse=True)
        return cls(median(nearness or [1]), lengths[int(LONG_SHARE * len(lengths))])

    def excess_length(self, replies: Sequence[str]) -> Tensor:
        """[N, 1], on a log scale."""
        limit = math.log1p(self.length or math.inf)
        return torch.tensor([[max(0.0, math.log1p(len(reply)) - limit)] for reply in replies])
