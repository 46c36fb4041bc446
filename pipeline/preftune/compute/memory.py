"""Fitting training into the memory at hand."""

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
SIZED_FOR = 12 * 768  # layers times width, of GPT-2 124M


def microbatch_tokens(trunk: PreTrainedModel, wanted: int = 0) -> int:
    """How many tokens a pass takes at once. By default, larger models and smaller GPUs get fewer."""
    tokens = CPU_TOKENS
    if trunk.device.type == "cuda":
        tokens = CUDA_TOKENS_A_GIB * torch.cuda.get_device_properties(trunk.device).total_memory >> 30
    return wanted or min(
        tokens, tokens * SIZED_FOR // (trunk.config.num_hidden_layers * trunk.config.hidden_size)
    )


def fit_for_training(trunk: PreTrainedModel, settings: Memory) -> int:
    """Applies the settings to a trunk, and returns its microbatch size in tokens."""
    if settings.gradient_checkpointing:
        # transformers' own switch works only in training mode, which would turn dropout on.
        for layer in trunk.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return min(ranks.gathered(microbatch_tokens(trunk, settings.microbatch_tokens)))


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
