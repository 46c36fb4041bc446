"""The online schedule: how far each round trains, how many labels it needs, and how many it may lose."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from preftune.config import Config

WITHDRAWN_SHARE = 0.05  # of its picks, past which a model no longer stands for the taste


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


def withdrawals(learned: str, keys: Iterable[str]) -> list[str]:
    """Empty unless too many of the `learned` keys are gone from `keys`: undone, corrected or left out."""
    then = Counter(learned.split())
    gone = (then - Counter(keys)).total()
    message = f"{gone} of the {then.total()} picks that it learned from are gone or left out"
    return [message] if gone > WITHDRAWN_SHARE * then.total() else []
