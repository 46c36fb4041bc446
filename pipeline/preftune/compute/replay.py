"""A step of fixed shapes, repeated. On CUDA it is recorded once, so that Python does not set its pace."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_thread = threading.local()


class Waits(TorchDispatchMode):
    """Lists the operations whose results the host needs, so that it would wait for a device."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        if operation.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = bool({Tag.data_dependent_output, Tag.dynamic_output_shape} & {*operation.tags})
        if waits or len({value.device for value in (*args, result) if _is_array(value)}) > 1:
            self.names.append(str(operation))
        return result


def recorded(step: Callable[[], None]) -> Callable[[], None]:
    """Of a step that has run once, never `Waits`, and changes its tensors in place. This does not run it."""
    if not hasattr(_thread, "stream"):
        _thread.stream, _thread.graph = torch.cuda.Stream(), None
    # Each recording reuses the memory of the thread's last, which must not be replayed again.
    graph, pool = torch.cuda.CUDAGraph(), _thread.graph and _thread.graph.pool()
    with torch.cuda.stream(_thread.stream):  # `torch.cuda.graph` would also empty the allocator's cache
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    _thread.graph = graph
    return graph.replay


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
