"""The online schedule: how far each round trains, and how many labels it needs first."""

import math
from typing import NamedTuple

from preftune.config import Config


class Round(NamedTuple):
    """Counted in PPO iterations."""

    end: int
    extra: int  # added to the budget so far, for labels that came after the last scheduled round
    labels: int


def labels_due(progress: float, initial: int, total: int) -> int:
    """The paper's schedule, `N0 + (Nr - N0)(1 - (1 - n/N)²)`."""
    return math.ceil(total - (total - initial) * (1 - progress) ** 2)


def schedule(config: Config, extra: int = 0) -> list[Round]:
    """A round starts with the labels that are due by its last episode, so none is ever late."""
    budget, labels = config.ppo.iterations, config.labels
    count = min(labels.rounds, budget) if config.reward.is_learned else 1
    ends = (math.ceil(budget * number / count) for number in range(1, count + 1))
    return [Round(end + extra, extra, labels_due(end / budget, labels.initial, labels.total)) for end in ends]
