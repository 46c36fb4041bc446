"""How commands' times change with a busy machine and with more picks.

python scripts/bench_scale.py busy
python scripts/bench_scale.py reward 100 1000 [--recipe quickstart]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from preftune import Run, import_picks
from preftune.data.prompt_sources import SHIPPED


def timed(title: str, *arguments: object, **environment: str) -> None:
    command, start = [sys.executable, "-m", "preftune", *map(str, arguments)], time.perf_counter()
    child = subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    assert not child.returncode, f"{command} failed"
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"{title}: {time.perf_counter() - start:.1f} s, {peak:.1f} GiB", flush=True)


def busy(scratch: Path) -> None:
    timed("smoke, alone", "run", "smoke", "--dir", scratch / "alone")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            timed("beside a busy core", "run", "smoke", "--dir", scratch / "beside")
            timed("the same, on one thread", "run", "smoke", "--dir", scratch / "one", OMP_NUM_THREADS="1")
        finally:
            other.kill()


def with_picks(folder: Path, recipe: str, count: int) -> Run:
    """Among runs of 12 words, where the longest wins."""
    openings, chance = SHIPPED["story-openings"].read_text("utf-8").splitlines(), random.Random(0)
    words, run = " ".join(openings).split(), Run.create(recipe, folder, {"labels.total": count})
    with (path := folder.with_suffix(".jsonl")).open("w") as file:
        for number in range(count):
            texts = [" " + " ".join(chance.choices(words, k=12)) for _ in range(4)]
            row = {"prompt": f"{number}. {chance.choice(openings)}", "candidates": texts}
            print(json.dumps(row | {"best": texts.index(max(texts, key=len))}), file=file)
    import_picks(run, path)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["busy", "reward"])
    parser.add_argument("picks", type=int, nargs="*")
    parser.add_argument("--recipe", default="smoke")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if options.table == "busy":
            busy(Path(scratch))
        for count in options.picks:
            timed(
                f"{count} picks",
                "reward",
                with_picks(Path(scratch, str(count)), options.recipe, count).folder,
            )


if __name__ == "__main__":
    main()
