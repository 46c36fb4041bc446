"""How large a model is, from its configuration alone."""

from typing import NamedTuple, Self

import torch
from torch import nn

from preftune.lm.loading import load_skeleton


class Size(NamedTuple):
    """In numbers of weights, unless a field says otherwise."""

    blocks: int
    tables: int  # the embeddings, with an output layer that is not tied to them
    head: int
    vocabulary: int
    widths: int  # of all layers' inputs and outputs. A token's activations and an adapter grow with it
    stored: int  # the bytes of a weight in the checkpoint

    @classmethod
    def of(cls, name: str) -> Self:
        trunk = load_skeleton(name)
        tables = {module.weight for module in trunk.modules() if isinstance(module, nn.Embedding)}
        blocks, words = set(trunk.parameters()) - tables, trunk.get_input_embeddings().weight
        is_tied = getattr(trunk.config, "tie_word_embeddings", True)
        return cls(
            sum(weight.numel() for weight in blocks),
            sum(table.numel() for table in tables) + (0 if is_tied else words.numel()),
            words.numel(),
            len(words),
            sum(sum(weight.shape) for weight in blocks if weight.ndim == 2),
            (trunk.config.dtype or torch.float32).itemsize,
        )

    @property
    def weights(self) -> int:
        return self.blocks + self.tables
