"""Runs replies through a transformer with each prompt computed once.

A row holds a prompt and then its replies end to end. Each reply's positions restart after the prompt,
and the attention mask hides the replies from each other, so every state equals the one that the reply
would have alone. Models that cannot take such a mask get the plain layout: one reply a row.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from preftune.lm import cpu_kernels

PROMPT, PADDING = 0, -1  # segment numbers; replies count from 1
WIDTH_STEP = 8  # few distinct shapes keep the matrix libraries' kernel caches small


class Group(NamedTuple):
    prompt: list[int]
    replies: list[list[int]]

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(map(len, self.replies))


class ReplyStates(NamedTuple):
    """For each reply, the state at the prompt's last token and then at each of its own tokens."""

    states: Tensor  # [N, 1 + T, D]
    tokens: Tensor  # [N, T]
    mask: Tensor  # [N, T]


def can_share_prompts(trunk: PreTrainedModel) -> bool:
    """Sliding windows, recurrent layers and ALiBi all depend on a token's column, not its position."""
    layers = DynamicCache(config=trunk.config).layers
    return (
        trunk.is_backend_compatible()
        and trunk.config._attn_implementation in ("sdpa", cpu_kernels.ATTENTION)
        and all(type(layer) is DynamicLayer for layer in layers)
    )


def batches_by_size(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Indices in batches of like size, each at most `budget` once padded, or else a single item."""
    batches: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        if not batches or (len(batches[-1]) + 1) * sizes[index] > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def in_batches[T](work: Callable[[list[int]], Iterable[T]], sizes: Sequence[int], budget: int) -> list[T]:
    """`work` gives a result for each index of a batch. They come back in the order of `sizes`."""
    results: dict[int, T] = {}
    for batch in batches_by_size(sizes, budget):
        results.update(zip(batch, work(batch), strict=True))
    return [results[index] for index in range(len(sizes))]


def reply_states(trunk: PreTrainedModel, groups: Sequence[Group], *, share: bool) -> ReplyStates:
    rows = groups if share else [Group(prompt, [reply]) for prompt, replies in groups for reply in replies]
    lengths = [len(reply) for row in rows for reply in row.replies]
    width = max(row.size for row in rows)
    width += -width % WIDTH_STEP

    ids, positions = np.zeros((2, len(rows), width), dtype=np.int64)
    segments = np.full_like(ids, PADDING)
    cells = np.zeros((len(lengths), 1 + max(lengths)), dtype=np.int64)  # into the flattened rows
    reply_cells = iter(cells)
    for row, (prompt, replies) in enumerate(rows):
        end = 0
        for segment, tokens in enumerate([prompt, *replies]):
            columns = np.arange(end, end + len(tokens))
            ids[row, columns], segments[row, columns] = tokens, segment
            positions[row, columns] = columns if segment == PROMPT else columns - end + len(prompt)
            if segment != PROMPT:
                next(reply_cells)[: 1 + len(tokens)] = row * width + np.append(len(prompt) - 1, columns)
            end += len(tokens)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(trunk.device)

    # With one reply a row, the padding is on the right and causal attention hides it.
    shared = len(rows) < len(lengths)
    visible = _visible(on_device(segments)) if shared else on_device(np.ones_like(ids))
    hidden = trunk(
        input_ids=on_device(ids), position_ids=on_device(positions), attention_mask=visible, use_cache=False
    ).last_hidden_state
    states = hidden.flatten(0, 1).index_select(0, on_device(cells.ravel())).unflatten(0, cells.shape)
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return ReplyStates(states, on_device(ids.ravel()[cells[:, 1:]]), on_device(mask))


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """[N, T, D] to [N, D], in fp32. It is 0 where no token counts."""
    return (values.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def _visible(segments: Tensor) -> Tensor:
    """[row, 1, query, key]: a token sees the earlier tokens of the prompt and of its own reply."""
    queries, keys = segments[:, None, :, None], segments[:, None, None, :]
    return ((keys == PROMPT) | (keys == queries)).tril()
