"""Held-out best-of-4 accuracy by the number of labels: the default reward model and the paper's recipe.

    python scripts/efficiency/bench_labels.py runs/labels

Results are kept in the folder, so it resumes, and several processes share the work.
"""

import argparse
import itertools
import random
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev

import torch
from filelock import FileLock, Timeout
from questions import CRITERIA, accuracy, answer, load_questions
from uncertainty import choose_actively

from preftune.compute.device import placement
from preftune.compute.seeding import seeded
from preftune.config import CANDIDATES, Reward
from preftune.data.files import read_json, replacing, write_json
from preftune.ppo.preference import choice_accuracy
from preftune.reward.head import Questions, fit_weights
from preftune.reward.model import RewardModel, Views
from preftune.reward.normalising import Samples
from preftune.reward.training import fit_head_then_trunk, frozen_features, normalise_head, train_on

COUNTS = (50, 100, 250, 500, 1000, 2000)
ERRORS, SEEDS = (0.0, 0.3), (0, 1, 2)
RATES, TUNED_AT = (7e-5, 1.5e-4, 3e-4, 6e-4), 1000
METHODS = {  # each with its name and its counts
    "paper": ("the paper's", COUNTS),
    "head": ("the head", COUNTS),
    "trunk": ("the head, then the trunk", [count for count in COUNTS if count >= Reward().trunk_from]),
    "active": ("the head, questions chosen", COUNTS[:3]),
}


class Experiment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with FileLock(folder / "questions.lock"):
            self.run, self.train, self.test = load_questions(folder)

    def model(self, settings: Reward, seed: int = 0) -> RewardModel:
        config = self.run.config
        return RewardModel.untrained(config.model, settings, placement(config), seeded(seed))

    @cached_property
    def features(self) -> list[torch.Tensor]:
        """Of the training and the test questions: [question, candidate, D]."""
        path = self.folder / "features.pt"
        with FileLock(self.folder / "features.lock"):
            if not path.exists():
                model, parts = self.model(Reward()), (self.train, self.test)
                with replacing(path) as partial:
                    torch.save([frozen_features(model, answer(part, CRITERIA[0])) for part in parts], partial)
        return [part.unflatten(0, (-1, CANDIDATES)) for part in torch.load(path)]

    @cached_property
    def views(self) -> Views:
        return self.model(Reward()).views

    def result(self, *cell: object, wait: bool = True) -> float:
        path = self.folder / "results" / "-".join(map(str, cell))
        with FileLock(f"{path}.lock", timeout=-1 if wait else 0):
            if not path.exists():
                write_json(path, self._measure(*cell))  # type: ignore[arg-type]
        return read_json(path)

    def cell(self, method: str, criterion: str, errors: float, count: int, seed: int) -> tuple[object, ...]:
        """The paper's learning rate is the one that does best on the test questions, in its favour."""
        rate = Reward().lr
        if method == "paper":
            rate = max(RATES, key=lambda rate: self.result(method, criterion, errors, TUNED_AT, 0, rate))
        return method, criterion, errors, count, seed, rate

    def _measure(
        self, method: str, criterion: str, errors: float, count: int, seed: int, rate: float
    ) -> float:
        order = random.Random(seed).sample(range(len(self.train)), len(self.train))
        picks = answer([self.train[index] for index in order], criterion, errors, seed)
        test, settings = answer(self.test, criterion), Reward(lr=rate)
        if method == "paper":
            model = self.model(settings := Reward(kind="full", lr=rate), seed)
            normalise_head(
                model, Samples([p.prompt for p in picks[:64]], [[*p.candidates] for p in picks[:64]])
            )
            train_on(model, picks[:count], settings, seeded(seed), lambda share: None)
            return accuracy(model, test)
        features = self.features[0][order].flatten(0, 1)
        asked = Questions.of(features[: count * CANDIDATES], picks[:count], self.views)
        if method == "trunk":
            model = self.model(settings, seed)
            fit_head_then_trunk(model, picks[:count], asked, settings, seeded(seed), lambda share: None)
            return accuracy(model, test)
        if method == "active":
            asked = choose_actively(Questions.of(features, picks, self.views), count)
        held_out = Questions.of(self.features[1].flatten(0, 1), test, self.views)
        return choice_accuracy(held_out.scores(fit_weights(asked)), held_out.best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    options = parser.parse_args()
    experiment = Experiment(options.folder)
    (experiment.folder / "results").mkdir(exist_ok=True)
    tasks = list(itertools.product(CRITERIA, ERRORS))
    tuning = (
        ("paper", *task, TUNED_AT, 0, rate) for task in tasks for rate in RATES if "paper" in options.methods
    )
    cells = (
        experiment.cell(method, criterion, errors, count, seed)
        for seed, count, (criterion, errors), method in itertools.product(
            SEEDS, COUNTS, tasks, options.methods
        )
        if count in METHODS[method][1]
    )
    for cell in itertools.chain(tuning, cells):
        try:
            print(*cell, f"{experiment.result(*cell, wait=False):.3f}", flush=True)
        except Timeout:  # another process has it
            continue
    print_table(experiment, options.methods)


def print_table(experiment: Experiment, methods: list[str]) -> None:
    print(f"\n| criterion | errors | reward model | {' | '.join(map(str, COUNTS))} |\n" + "|---" * 9 + "|")
    for criterion, errors, method in itertools.product(CRITERIA, ERRORS, methods):
        name, counts = METHODS[method]
        name += f", lr {experiment.cell(method, criterion, errors, 0, 0)[-1]:g}" * (method == "paper")
        cells = dict.fromkeys(COUNTS, "")
        for count in counts:
            results = [
                experiment.result(*experiment.cell(method, criterion, errors, count, s)) for s in SEEDS
            ]
            cells[count] = f"{fmean(results):.3f} ± {stdev(results):.3f}"
        print(f"| {criterion} | {errors:.0%} | {name} | {' | '.join(cells.values())} |")


if __name__ == "__main__":
    main()
