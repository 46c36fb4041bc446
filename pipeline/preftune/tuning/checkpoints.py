"""A tuner on disk: all of it in a checkpoint, or only its trained weights and notes in a version."""

import json
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from preftune.compute.ranks import on_cpu
from preftune.console import warn
from preftune.tuning.tuner import Tuner


class Trained(NamedTuple):
    weights: dict[str, Tensor]
    notes: dict[str, Any]


def save_checkpoint(path: Path, name: str, tuner: dict[str, Any]) -> None:
    with path.open("wb") as file:  # given a path, torch would hide the cause of a failed write
        torch.save({"inputs": name, "tuner": tuner}, file)


@contextmanager
def saving(save: Callable[[dict[str, Any]], None]) -> Iterator[Callable[[Tuner], None]]:
    """A GPU trains on while a copy of its state is written. A CPU has no memory to spare for one."""
    writes: list[Future[None]] = []

    def finish() -> None:
        while writes:
            writes.pop().result()

    def begin(tuner: Tuner) -> None:
        finish()
        if tuner.policy.trunk.device.type == "cpu":
            save(tuner.state_dict())
        else:
            writes.append(writer.submit(save, on_cpu(tuner.state_dict())))

    with ThreadPoolExecutor(1) as writer:
        try:
            yield begin
        finally:
            finish()


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """Its name is under "inputs". None if it is gone or damaged."""
    if not path.exists():
        return None
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        warn(f"{path} is damaged, and is not used")
        return None


def save_trained(path: Path, tuner: Tuner) -> None:
    weights = {name: weight.cpu().contiguous() for name, weight in tuner.trunk_weights().items()}
    save_file(weights, path, {"notes": json.dumps(tuner.notes())})


def load_trained(path: Path) -> Trained:
    with safe_open(path, "pt") as file:
        names = file.keys()
        return Trained({name: file.get_tensor(name) for name in names}, json.loads(file.metadata()["notes"]))
