"""Fitting training into the memory at hand."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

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
SIZED_FOR = 12 * 768  # layers times width, of GPT-2 124M


def reading_tokens(device: torch.device) -> int:
    """How many tokens a pass with no gradients takes at once."""
    if device.type != "cuda":
        return CPU_TOKENS
    return CUDA_TOKENS_A_GIB * torch.cuda.get_device_properties(device).total_memory >> 30


def microbatch_tokens(trunk: PreTrainedModel, wanted: int = 0) -> int:
    """And a pass with gradients. By default, larger models and smaller GPUs get fewer."""
    tokens = reading_tokens(trunk.device)
    return wanted or min(
        tokens, tokens * SIZED_FOR // (trunk.config.num_hidden_layers * trunk.config.hidden_size)
    )


def cached_tokens(trunk: PreTrainedModel) -> int:
    """How many tokens' keys and values sampling may hold."""
    config, room = trunk.config.get_text_config(), CACHE_BYTES
    if trunk.device.type == "cuda":
        room = torch.cuda.get_device_properties(trunk.device).total_memory // 8
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return room // (2 * config.num_hidden_layers * width * trunk.dtype.itemsize)


def fit_for_training(trunk: PreTrainedModel, settings: Memory) -> int:
    """Applies the settings to a trunk, and returns its microbatch size in tokens."""
    if settings.gradient_checkpointing:
        # transformers' own switch works only in training mode, which would turn dropout on.
        for layer in trunk.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return min(ranks.gathered(microbatch_tokens(trunk, settings.microbatch_tokens)))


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
