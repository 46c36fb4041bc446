"""Runs replies through a transformer with each prompt computed once.

A row holds a prompt and then its replies end to end. Each reply's positions restart after the prompt,
and the attention mask hides the replies from each other, so every state equals the one that the reply
would have alone. Where prompts share a long opening, such as a system prompt, several go in a row
behind one copy of it. Models that cannot take such a mask get the plain layout: one reply a row.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from preftune.compute.device import sent
from preftune.lm import cpu_kernels

SHARED, PADDING = 0, -1  # in place of a prompt's or a reply's number, which count from 1
OPENING_SHARE = 0.2  # of all tokens, from which sharing it pays for the longer rows
ROW_TOKENS = 1024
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


def shared_opening(prompts: Sequence[list[int]]) -> int:
    """How many tokens all the prompts begin with. Each keeps at least one of its own."""
    first, last, most = min(prompts), max(prompts), min(map(len, prompts)) - 1  # what these share, all do
    return next((place for place in range(most) if first[place] != last[place]), most)


def groups_a_pass(groups: Sequence[Group], budget: int, *, share: bool) -> int:
    """How many of these `reply_states` can take at once, within `budget` tokens."""
    opening = _opening(groups) if share else 0
    rows = math.ceil(budget / ROW_TOKENS)
    return max(1, (budget - rows * opening) // (max(group.size for group in groups) - opening))


def reply_states(trunk: PreTrainedModel, groups: Sequence[Group], *, share: bool) -> ReplyStates:
    opening = _opening(groups) if share else 0
    rows = _rows(groups, opening) if share else [[Group(p, [r])] for p, replies in groups for r in replies]
    lengths = [len(reply) for group in groups for reply in group.replies]
    width = opening + max(sum(group.size - opening for group in row) for row in rows)
    width += -width % WIDTH_STEP

    ids, positions = np.zeros((2, len(rows), width), dtype=np.int64)
    owners = np.full((len(rows), width, 2), PADDING)  # each token's prompt and reply
    ids[:, :opening], positions[:, :opening] = groups[0].prompt[:opening], np.arange(opening)
    owners[:, :opening] = SHARED
    cells = np.zeros((len(lengths), 1 + max(lengths)), dtype=np.int64)  # into the flattened rows
    reply_cells = iter(cells)
    for row, members in enumerate(rows):
        end = opening
        for number, (prompt, replies) in enumerate(members, 1):
            prompt_end = end + len(prompt) - opening
            for segment, tokens in enumerate([prompt[opening:], *replies]):
                columns = np.arange(end, end + len(tokens))
                ids[row, columns], owners[row, columns] = tokens, (number, segment)
                positions[row, columns] = columns - end + (opening if segment == SHARED else len(prompt))
                if segment != SHARED:
                    next(reply_cells)[: 1 + len(tokens)] = row * width + np.append(prompt_end - 1, columns)
                end += len(tokens)

    device = trunk.device

    def on_device(array: np.ndarray) -> Tensor:
        return sent(torch.from_numpy(array), device)

    # With one reply a row, the padding is on the right and causal attention hides it.
    shared = len(rows) < len(lengths)
    visible = _visible(on_device(owners)) if shared else on_device(np.ones_like(ids))
    hidden = trunk(
        input_ids=on_device(ids), position_ids=on_device(positions), attention_mask=visible, use_cache=False
    ).last_hidden_state
    states = hidden.flatten(0, 1).index_select(0, on_device(cells.ravel())).unflatten(0, cells.shape)
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return ReplyStates(states, on_device(ids.ravel()[cells[:, 1:]]), on_device(mask))


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """[N, T, D] to [N, D], in fp32. It is 0 where no token counts."""
    return (values.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def _opening(groups: Sequence[Group]) -> int:
    opening = shared_opening([group.prompt for group in groups])
    return opening if opening * len(groups) >= OPENING_SHARE * sum(group.size for group in groups) else 0


def _rows(groups: Sequence[Group], opening: int) -> list[list[Group]]:
    """In order, and about equally long."""
    if not opening:
        return [[group] for group in groups]
    sizes = np.array([group.size - opening for group in groups])
    count = math.ceil(sizes.sum() / max(ROW_TOKENS - opening, opening))
    places = (sizes.cumsum() - sizes / 2) * count // sizes.sum()
    return [list(compress(groups, places == place)) for place in np.unique(places)]


def _visible(owners: Tensor) -> Tensor:
    """[row, 1, query, key]: a token sees the earlier tokens of the opening, its prompt and its own reply."""
    queries, keys = owners[:, None, :, None], owners[:, None, None, :]
    return ((keys == SHARED) | (keys == queries)).all(-1).tril()
