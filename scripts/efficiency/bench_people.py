"""The default head's accuracy on labels that people gave, beside letting the longer answer win.

    python scripts/efficiency/bench_people.py --pplm sentiment_pairs.jsonl --pandalm testset-v1.json

Each vote is a pick, and ties are left out. Five folds never share a prompt or, for PPLM, an opening.
"""

import argparse
import re
from pathlib import Path

from preftune.compute.device import placement
from preftune.compute.seeding import seeded
from preftune.labels.formats.ballot import Columns
from preftune.labels.reading import read_labels
from preftune.labels.store import Example, Pick
from preftune.reward.lessons import Lesson, against_other_prompts, informative
from preftune.reward.model import RewardModel
from preftune.reward.training import fit_head, frozen_questions
from preftune.run.recipes import build_config, parse_overrides


def pplm(path: Path) -> list[Pick]:
    """Which passage is more positive."""
    picks = []
    for question, worst in (("more_positive", False), ("more_negative", True)):
        columns = Columns(candidates=["a", "b"], best=["votes"], where=[f"question={question}"], worst=worst)
        for _, pick, _ in read_labels(path, columns).labels:
            texts = [pick.prompt + ending for ending in pick.candidates]
            opening = " ".join(re.findall(r"\w+", texts[0])[:2]).removesuffix("front")
            picks.append(Pick(opening, [text.removeprefix(opening) for text in texts], pick.best))
    return picks


def pandalm(path: Path) -> list[Pick]:
    annotators = [f"annotator{number}" for number in (1, 2, 3)]
    columns = Columns(prompt=["instruction", "input"], best=annotators, counts_from=1, ties=["0"])
    return [label.pick for label in read_labels(path, columns).labels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("--pplm", "--pandalm"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    config = build_config(parse_overrides((options := parser.parse_args()).set))
    model = RewardModel.untrained(config.model, config.reward, placement(config), seeded(0), trainable=False)
    print("| labels | picks | prompts | accuracy | the longer wins | length's share |\n" + "|---" * 6 + "|")
    for read in (pplm, pandalm):
        picks = informative(read(getattr(options, read.__name__)))
        good = list(dict.fromkeys(Example(pick.prompt, pick.candidates[pick.best]) for pick in picks))
        lessons: list[Lesson] = [*picks, *(against_other_prompts(good, 0) if config.reward.relevance else [])]
        model.learn_norms(good)
        result = fit_head(model, lessons, frozen_questions(model, lessons), seeded(0))
        low, high = result.accuracy_ci
        print(
            f"| {read.__name__} | {len(picks)} | {len({pick.prompt for pick in picks})} "
            f"| {result.accuracy:.2f} ({low:.2f} to {high:.2f}) | {result.longest_wins:.2f} "
            f"| {result.length_share:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
