"""Fitting training into the memory at hand."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from preftune.compute import ranks
from preftune.config import Memory
from preftune.errors import PreftuneError

CPU_TOKENS, CUDA_TOKENS_A_GIB = 2048, 512
CACHE_BYTES, LARGE_BYTES = 3 << 29, 1 << 30
M_MMAP_THRESHOLD, SMALLEST_ACTIVATION = -3, 256 << 10
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
SIZED_FOR = 12 * 768  # layers times width, of GPT-2 124M


def capacity(device: torch.device) -> int:
    """In bytes: a CUDA GPU's memory, or else the machine's with its swap, or its container's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    machine = psutil.virtual_memory().total + psutil.swap_memory().total
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    return min(machine, int(limit)) if limit.isdecimal() else machine


def reading_tokens(device: torch.device) -> int:
    """How many tokens a pass with no gradients takes at once."""
    return CUDA_TOKENS_A_GIB * capacity(device) >> 30 if device.type == "cuda" else CPU_TOKENS


def microbatch_tokens(config: Any, device: torch.device, wanted: int = 0) -> int:
    """And a pass with gradients. By default, larger models and smaller GPUs get fewer."""
    tokens, config = reading_tokens(device), config.get_text_config()
    return wanted or min(tokens, tokens * SIZED_FOR // (config.num_hidden_layers * config.hidden_size))


def cache_room(device: torch.device) -> int:
    """The bytes of keys and values that sampling may hold."""
    return capacity(device) // 8 if device.type == "cuda" else CACHE_BYTES


def cache_bytes_a_token(config: Any, itemsize: int) -> int:
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return 2 * config.num_hidden_layers * width * itemsize


def fit_for_training(trunk: PreTrainedModel, settings: Memory) -> int:
    """Applies the settings to a trunk, and returns its microbatch size in tokens."""
    if settings.gradient_checkpointing:
        # transformers' own switch works only in training mode, which would turn dropout on.
        for layer in trunk.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return min(ranks.gathered(microbatch_tokens(trunk.config, trunk.device, settings.microbatch_tokens)))


def return_freed_memory(trunk: PreTrainedModel) -> None:
    """For a large model on a CPU. glibc leaves holes between activations, of 1.5 times their own size."""
    is_large = sum(weight.nbytes for weight in trunk.parameters()) > LARGE_BYTES
    if is_large and trunk.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, SMALLEST_ACTIVATION)


def explaining_training_memory(tokens: int) -> AbstractContextManager[None]:
    return explaining_memory(
        f"lower memory.microbatch_tokens (now {tokens}) or set memory.gradient_checkpointing = true"
    )


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an error class for it.
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        raise PreftuneError(f"out of memory: {advice}") from None
