"""Where each PPO iteration's figures go: metrics.jsonl, and accelerate's trackers."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from accelerate import Accelerator
from accelerate.tracking import get_available_trackers

from preftune.config import Config, flatten
from preftune.data.files import write_text
from preftune.errors import PreftuneError

Metrics = Mapping[str, float]


def require_trackers(names: Sequence[str]) -> None:
    available = [str(tracker) for tracker in get_available_trackers()]
    if missing := set(names) - set(available):
        found = ", ".join(available) or "none"
        raise PreftuneError(f"ppo.trackers: {min(missing)!r} is not installed (found: {found})")


def write_metrics(folder: Path, history: Sequence[Metrics]) -> None:
    write_text(folder / "metrics.jsonl", "".join(json.dumps(metrics) + "\n" for metrics in history))


@contextmanager
def metrics_log(
    folder: Path, config: Config, history: Sequence[Metrics]
) -> Iterator[Callable[[Metrics], None]]:
    require_trackers(config.ppo.trackers)
    write_metrics(folder, history)
    accelerator = Accelerator(
        mixed_precision="no", log_with=[*config.ppo.trackers] or None, project_dir=folder / "trackers"
    )
    accelerator.init_trackers(
        "preftune", {k: str(value) for k, value in flatten(config.model_dump()).items()}
    )
    with (folder / "metrics.jsonl").open("a", encoding="utf-8") as file:

        def log(metrics: Metrics) -> None:
            print(json.dumps(metrics), file=file, flush=True)
            accelerator.log(dict(metrics), step=int(metrics["episodes"]))

        try:
            yield log
        finally:
            for tracker in accelerator.trackers:  # `end_training` would also disband the ranks
                tracker.finish()
