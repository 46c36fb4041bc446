"""Data parallelism. The first process runs the program, and the others only repeat the calls it sends.

Inside such a call every rank holds the whole batch's tokens and scores, and only the passes through a
model are shared out. So whitening, KL and random draws are those of a single process by construction.
With one process, and outside a shared call, everything here is a plain local call.
"""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from preftune.errors import PreftuneError, first_line

IDLE_LIMIT = timedelta(days=365)  # the other ranks wait for as long as people label
BUCKET_ELEMENTS = 1 << 24  # summed in one exchange

_channel: Any = None  # carries Python objects between the processes; None when there is one
_objects: dict[int, Any] = {}
_released: list[int] = []
_keys = itertools.count()
_thread = threading.local()


def size() -> int:
    """How many ranks are making the current call."""
    return dist.get_world_size() if getattr(_thread, "is_together", False) else 1


def share[Items: (Sequence[Any], Tensor)](items: Items) -> Items:
    """This rank's run of the items. It may be empty."""
    rank, count = (dist.get_rank(), size()) if size() > 1 else (0, 1)
    return items[len(items) * rank // count : len(items) * (rank + 1) // count]


def spread[Items: (Sequence[Any], Tensor), T](
    function: Callable[[Items], Sequence[T]], items: Items
) -> list[T]:
    """`function(items)`, with each rank doing its share. Among several, tensors come back on the CPU."""
    if size() == 1:
        return list(function(items)) if len(items) else []
    mine = share(items)
    try:
        with _together(False):
            result: object = spread(function, mine)
    except PreftuneError as error:  # raised on every rank below, or the others would wait for this one
        result = error
    parts: list[Any] = gathered(result)
    for part in parts:
        if isinstance(part, PreftuneError):
            raise part
    return [item for part in parts for item in part]


def gathered[T](value: T) -> list[T]:
    """Each rank's value, the first rank's first.

    Machines differ in hardware and rounding, so whatever all ranks must decide alike goes through here.
    """
    if size() == 1:
        return [value]
    values: list[Any] = [None] * size()
    with _in_contact():
        dist.all_gather_object(values, on_cpu(value), _channel)
    return values


def on_cpu(value: Any) -> Any:
    """With new lists and dicts. Every reader would put a pickled GPU tensor on the writer's GPU."""
    if isinstance(value, Tensor):
        return value.cpu()
    if isinstance(value, dict):
        return {key: on_cpu(each) for key, each in value.items()}
    return list(map(on_cpu, value)) if isinstance(value, list) else value


def add_up(*tensors: Tensor) -> None:
    """Replace each tensor by its sum over the ranks."""
    if size() == 1:
        return
    buckets = (total // BUCKET_ELEMENTS for total in itertools.accumulate(map(Tensor.numel, tensors)))
    for _, members in itertools.groupby(zip(buckets, tensors, strict=True), key=itemgetter(0)):
        bucket = [tensor for _, tensor in members]
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        with _in_contact():
            dist.all_reduce(flat)
        for tensor, total in zip(bucket, flat.split([*map(Tensor.numel, bucket)]), strict=True):
            tensor.copy_(total.view_as(tensor))


class Shared[T]:
    """An object that every rank makes for itself. Functions and `args` must be picklable."""

    def __init__(self, make: Callable[..., T], *args: Any, **first_rank_only: Any) -> None:
        self._key = next(_keys)
        if _channel is not None:
            weakref.finalize(self, _released.append, self._key)
        with self._sent(True, make, args):
            self.local = make(*args, **first_rank_only)

    def call(self, method: Callable[..., Any], *args: Any) -> Any:
        with self._sent(False, method, args):
            return method(self.local, *args)

    @contextmanager
    def _sent(self, is_new: bool, function: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[None]:
        if _channel is not None:
            released = [_released.pop() for _ in range(len(_released))]
            _broadcast((self._key, is_new, function, args, released))
        with _together(_channel is not None):
            yield


def launch(program: Callable[[], None]) -> None:
    """Under torchrun or `accelerate launch`: run `program` on the first rank, and serve it on the rest."""
    global _channel
    from accelerate import PartialState

    if not torch.cuda.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"
    state = PartialState(cpu=not torch.cuda.is_available())
    _channel = dist.new_group(backend="gloo", timeout=IDLE_LIMIT)
    if state.is_main_process:
        program()
        _broadcast(None)  # not after a failure, when the others may be in the middle of a call
    else:
        _serve()
    dist.destroy_process_group()
    _channel = None  # this joins its threads, which abort the process if they outlive the interpreter


def _serve() -> None:
    while True:
        try:
            message = _broadcast(None)
        except PreftuneError:  # the first rank has gone, and has said why
            raise SystemExit(1) from None
        if message is None:
            return
        key, is_new, function, args, released = message
        for old in released:
            _objects.pop(old, None)
        with _together(True):
            if is_new:
                _objects[key] = function(*args)
            else:
                function(_objects[key], *args)


def _broadcast(message: Any) -> Any:
    box = [message]
    with _in_contact():
        dist.broadcast_object_list(box, 0, _channel)
    return box[0]


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        advice = "The same command goes on from the last checkpoint"
        raise PreftuneError(f"lost contact with another process ({first_line(error)}). {advice}") from None


@contextmanager
def _together(value: bool) -> Iterator[None]:
    before, _thread.is_together = getattr(_thread, "is_together", False), value
    try:
        yield
    finally:
        _thread.is_together = before
