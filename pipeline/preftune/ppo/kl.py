"""The KL penalty: R = r - β·log(π/ρ), and the control of β."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

ERROR_CLIP = 0.2
BRAKE = 3.0
BRAKE_LIMIT = 0.7
RECOVERY = 1.25
SLACK = 0.1  # a batch's KL is noisy, so retreating from every excess would hold it under its target


def penalised_rewards(scores: Tensor, log_ratios: Tensor, mask: Tensor, beta: float) -> Tensor:
    """Each step pays its own log-ratio, and an episode's last step also gets its score."""
    is_last = mask & ~pad(mask[..., 1:], (0, 1))
    return (scores.unsqueeze(-1) * is_last - beta * log_ratios).where(mask, 0)


@dataclass
class KLController:
    """β is fixed when `target` is None. Otherwise it is the product of two parts.

    `base` follows Ziegler et al.: `base *= 1 + gain * clip(KL / target - 1, ±0.2)`. That takes tens
    of iterations to act, so with `is_fast` a second factor answers the latest KL at once.
    """

    base: float
    target: float | None = None
    gain: float = 0.1
    error: float = 0.0
    pace: float = 1.0  # scales the learning rate: it falls while the policy keeps overshooting
    is_fast: bool = True

    @property
    def beta(self) -> float:
        return self.base * math.exp(BRAKE * _clip(self.error, BRAKE_LIMIT))

    @property
    def retreat(self) -> float:
        """The share of the way back to ρ that brings the KL down to near its target.

        Near ρ, the KL grows with the square of the distance between the weights.
        """
        return 1 - math.sqrt((1 + SLACK) / (1 + max(SLACK, self.error)))

    def observe(self, kl: float) -> float:
        """Takes a batch's KL, and returns the β that this batch pays."""
        if self.target is None:
            return self.base
        before, error = self.base, kl / self.target - 1
        self.base *= 1 + self.gain * _clip(error, ERROR_CLIP)
        if not self.is_fast:
            return before
        self.error = error
        self.pace = min(1.0, self.pace * (1 - self.retreat) * (RECOVERY if error < 0 else 1))
        return self.beta


def _clip(value: float, limit: float) -> float:
    return max(-limit, min(limit, value))
