"""Masked against plain PPO on the lane task, with the same seeds, settings and number of steps."""

from pathlib import Path

import numpy as np
from scipy import stats

from preftune.data.files import write_json
from preftune.report.plots import COLOURS, panels
from preftune.toys.tasks import lane, learn

METHODS = {"masked": True, "plain": False}


def compare_masking(seeds: range, traffic: bool, folder: Path) -> dict[str, dict[str, float]]:
    """Each method's final means, and the half-widths of their 95% intervals over the seeds."""
    folder.mkdir(parents=True, exist_ok=True)
    titles = ["Greedy return, % of the optimum", "Illegal actions so far"]
    figure, axes = panels(titles, "Environment steps", columns=2)
    results: dict[str, dict[str, float]] = {}
    for (name, masked), colour in zip(METHODS.items(), COLOURS, strict=True):
        tasks = [lane(seed, traffic=traffic, masked=masked)._replace(stop_at=None) for seed in seeds]
        steps, scores, illegal = np.array([learn(task) for task in tasks]).transpose(2, 0, 1)
        results[name] = {}
        series = {"percent_of_optimum": 100 * scores / tasks[0].best_score, "illegal_actions": illegal}
        for panel, (key, values) in zip(axes, series.items(), strict=True):
            mean, margin = values.mean(0), stats.sem(values) * stats.t.ppf(0.975, len(seeds) - 1)
            panel.plot(steps[0], mean, color=colour, label=name)
            panel.fill_between(steps[0], mean - margin, mean + margin, color=colour, alpha=0.2, linewidth=0)
            results[name] |= {key: float(mean[-1]), f"{key}_margin": float(margin[-1])}
    axes[0].set_ylim(0, 105)
    axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(folder / "compare.png", dpi=130)
    write_json(folder / "compare.json", results)
    return results
