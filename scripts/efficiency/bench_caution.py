"""PPO on the head's score, with and without a penalty on its uncertainty.

python scripts/efficiency/bench_caution.py runs/labels
"""

import argparse
import itertools
import random
from pathlib import Path

from questions import answer
from tuning import Tuning
from uncertainty import Cautious

LABELS = ((64, 0.0), (256, 0.3))  # how many, and the share that are wrong
SEEDS, PROMPTS, PPO = (0, 1, 2), 96, {"episodes": 640}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    tuning = Tuning(parser.parse_args().folder, PROMPTS)
    print("| labels | errors | seed | true reward (KL) | with the penalty |\n" + "|---" * 5 + "|")
    for seed, (count, errors) in itertools.product(SEEDS, LABELS):
        picks = answer(random.Random(seed).sample(tuning.train, count), "sentiment", errors, seed)
        cautious = Cautious(*tuning.head(picks))
        results = []
        for reward in (cautious.model, cautious):
            *_, tuner = tuning.steps(reward, PPO, seed)
            kl, score = tuning.measure(tuner)
            results.append(f"{score:.2f} ({kl:.1f})")
        print(f"| {count} | {errors:.0%} | {seed} | {' | '.join(results)} |", flush=True)


if __name__ == "__main__":
    main()
