"""Confidence intervals."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist, fmean

Z = NormalDist().inv_cdf(0.975)


def wilson_interval(rate: float, trials: float) -> tuple[float, float]:
    """95%. Unlike SciPy's, it takes a rate that ties have made fractional; it is then conservative."""
    centre = rate + Z**2 / (2 * trials)
    spread = Z * (rate * (1 - rate) / trials + Z**2 / (4 * trials**2)) ** 0.5
    scale = 1 + Z**2 / trials
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def grouped_interval(outcomes: Sequence[float], groups: Sequence[Hashable]) -> tuple[float, float]:
    """Wilson's, for outcomes from 0 to 1 that may go together within a group, such as one prompt's.

    They count as the number of independent trials whose mean would vary as much.
    """
    rate, variance = fmean(outcomes), grouped_variance(outcomes, groups)
    sizes = list(map(len, _by_group(outcomes, groups)))
    fewest = len(outcomes) ** 2 / sum(size**2 for size in sizes)  # if each group always agreed
    trials = rate * (1 - rate) / variance if variance else fewest
    return wilson_interval(rate, min(len(outcomes), max(fewest, trials)))


def grouped_variance(values: Sequence[float], groups: Sequence[Hashable]) -> float:
    """Of the mean, taking only the groups as independent."""
    mean, parts = fmean(values), _by_group(values, groups)
    squares = sum((sum(part) - mean * len(part)) ** 2 for part in parts)
    return squares / len(values) ** 2 * len(parts) / max(1, len(parts) - 1)


def _by_group(values: Sequence[float], groups: Sequence[Hashable]) -> list[list[float]]:
    parts = defaultdict(list)
    for value, group in zip(values, groups, strict=True):
        parts[group].append(value)
    return list(parts.values())
