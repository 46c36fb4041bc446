"""The paper's mock sentiment experiment at a small size: true reward against KL.

    python scripts/efficiency/mock_sentiment.py runs/labels

It writes mock-sentiment.png and mock-sentiment.json in the folder, which bench_labels.py can share.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from questions import answer
from torch import Tensor
from tuning import Tuning

from preftune import Bench
from preftune.data.files import read_json, write_json
from preftune.labels.scorers import Scorer
from preftune.report.plots import panels

COUNTS = (64, 256, 1024)
PROMPTS, SAMPLES = 32, 256
PPO = {"episodes": 640, "beta": 0.05, "adaptive_beta": False}
CHECK_AT = (2, 4, 7, 12, 20)  # iterations
Curve = list[tuple[float, float]]  # KL, true reward


class Experiment(Tuning):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, PROMPTS)
        scores = self.judged(Bench(self.run, seed=0).replies(self.reference, self.prompts, SAMPLES))
        self.mean, self.spread = float(scores.mean()), float(scores.std())
        self.untuned = (scores - self.mean) / self.spread

    def reweighted(self, weights: Tensor) -> float:
        return float((weights * self.untuned.sort().values).sum(-1).mean())

    def best_of_n(self) -> Curve:
        """Exact on the samples: the best of n lies below a share q of them with chance q to the n."""
        shares = torch.linspace(0, 1, SAMPLES + 1)
        return [
            (math.log(n) - (n - 1) / n, self.reweighted((shares**n).diff())) for n in (1, 2, 4, 8, 16, 32, 64)
        ]

    def optimum(self) -> Curve:
        """ρ·exp(r/β), by reweighting ρ's samples. Its KL cannot pass the log of their count."""
        curve = []
        for sharpness in (0, 0.25, 0.5, 1, 1.5, 2.5, 4, 8, 16, 32):
            weights = (sharpness * self.untuned.sort().values).softmax(1)
            kl = float(weights.xlogy(weights * SAMPLES).sum(1).mean())
            curve.append((kl, self.reweighted(weights)))
        return [point for point in curve if point[0] < math.log(SAMPLES) - 1]

    def rewards(self) -> Iterator[tuple[str, Scorer]]:
        yield "RL on the true reward", self.judge
        for count in COUNTS:
            yield f"{count} labels", self.head(answer(self.train[:count], "sentiment"))[0]

    def tuned(self, reward: Scorer) -> Curve:
        points = (self.measure(tuner) for tuner in self.steps(reward, PPO) if tuner.iteration in CHECK_AT)
        return [(0.0, 0.0), *((kl, (score - self.mean) / self.spread) for kl, score in points)]


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure, (panel,) = panels(["True reward, in standard deviations of the untuned model's"], "KL (nats)", 1)
    for name, curve in curves.items():
        style = "o-" if "RL" in name or "labels" in name else "--"
        panel.plot(*zip(*curve, strict=True), style, markersize=4, label=name)
    figure.set_size_inches(9, 4.2)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    path = parser.parse_args().folder / "mock-sentiment.json"
    if not path.exists():
        experiment = Experiment(path.parent)
        curves = {
            "Estimated optimum": experiment.optimum(),
            "Best of n by the true reward": experiment.best_of_n(),
        }
        for name, reward in experiment.rewards():
            curves[name] = experiment.tuned(reward)
            print(name, [(round(kl, 1), round(score, 2)) for kl, score in curves[name]], flush=True)
        write_json(path, curves)
    plot(read_json(path), path.with_suffix(".png"))


if __name__ == "__main__":
    main()
