"""`preftune estimate` beside what each stage then takes, in a process of its own.

python scripts/bench_estimate.py quickstart [KEY=VALUE ...]

The recipe needs a model as its labeler, one round and no warm start.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from preftune import Run, estimate, run_stage
from preftune.results import Cost
from preftune.run.recipes import parse_overrides


def measure(folder: Path, stage: str) -> Cost:
    import_module("preftune.runner.foresight")  # a whole run pays for its imports only once
    before, start = disk(folder), time.perf_counter()
    run_stage(Run(folder), stage)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds=time.perf_counter() - start, memory=peak, disk=disk(folder) - before)


def disk(folder: Path) -> int:
    return sum(
        {(s := path.stat()).st_ino: s.st_size for path in folder.rglob("*") if path.is_file()}.values()
    )


def main() -> None:
    recipe, *overrides = sys.argv[1:]
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        Run.create(recipe, folder := Path(scratch, "run"), parse_overrides(overrides))
        expected = pool.submit(foresee, folder).result()
        print("| stage | seconds, estimated and taken | memory, GiB | disk, MB |\n|---|---|---|---|")
        for stage, cost in expected.items():
            real = pool.submit(measure, folder, stage).result()
            print(
                f"| {stage} | {cost.seconds:.0f}, {real.seconds:.0f} | {cost.memory / 2**30:.1f}, "
                f"{real.memory / 2**30:.1f} | {cost.disk / 1e6:.1f}, {real.disk / 1e6:.1f} |",
                flush=True,
            )
        print(Run(folder).status().eval)


def foresee(folder: Path) -> dict[str, Cost]:
    return estimate(Run(folder)).stages


if __name__ == "__main__":
    main()
