"""Confidence intervals."""

from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)


def wilson_interval(rate: float, trials: int) -> tuple[float, float]:
    """95%. Unlike SciPy's, it takes a rate that ties have made fractional; it is then conservative."""
    centre = rate + Z**2 / (2 * trials)
    spread = Z * (rate * (1 - rate) / trials + Z**2 / (4 * trials**2)) ** 0.5
    scale = 1 + Z**2 / trials
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
