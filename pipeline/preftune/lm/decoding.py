"""The decode loop: several replies a prompt, with each prompt computed and cached once.

Where the model allows it, a prompt's replies advance side by side in one row of the cache, hidden
from each other by the attention mask. Otherwise the prompt's cache is copied for each reply.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from preftune.lm.model import LanguageModel
from preftune.lm.packing import shared_opening

LEAST_SAVING = 64  # tokens, for which it pays to run the prompts' shared opening by itself
DROP_SHARE = 0.25  # finished rows leave the batch once they are this share of it


@torch.no_grad()
def decode(
    model: LanguageModel, prompts: Sequence[list[int]], uniforms: Tensor, stops_from: Tensor, sharpness: float
) -> list[list[int]]:
    """Draw K replies to each prompt, in order, from `uniforms` [P, K, T, 2].

    A reply ends with the first token drawn at a step of at least `stops_from[token]`, or after T tokens.
    """
    trunk, device = model.trunk, model.trunk.device
    _, count, steps, _ = uniforms.shape
    opening = shared_opening(prompts) if model.share_prompts else 0
    opening *= opening * (len(prompts) - 1) >= LEAST_SAVING
    ids = _pad_left([torch.tensor(prompt[opening:]) for prompt in prompts]).to(device)
    own = _pad_left([torch.ones(len(prompt) - opening, dtype=torch.bool) for prompt in prompts]).to(device)
    visible = pad(own, (opening, 0), value=True)
    width, positions = visible.shape[1], (visible.cumsum(1) - 1).clamp(min=0)
    lanes = count if model.share_prompts else 1  # replies a row
    if model.share_prompts:
        capacity = width + steps * lanes
        cache = Cache(layers=[_ReservedLayer(capacity) for _ in range(trunk.config.num_hidden_layers)])
    else:
        cache = DynamicCache(config=trunk.config)
    # The GPU check runs on transformers 5.17, which has the second name.
    keyword = "cache" if "cache" in inspect.signature(trunk.forward).parameters else "past_key_values"

    def advance(tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, keyword: cache}
        return trunk(**inputs, use_cache=True).last_hidden_state

    if opening:
        advance(ids.new_tensor([prompts[0][:opening]]), positions[:1, :opening], visible[:1, :opening])
        cache.reorder_cache(ids.new_zeros(len(prompts)))
    states = advance(ids, positions[:, opening:], visible)[:, -1:].expand(-1, lanes, -1)
    if lanes < count:
        copies = torch.arange(len(prompts), device=device).repeat_interleave(count)
        cache.reorder_cache(copies)
        states, visible = states[copies], visible[copies]

    prompt_lengths = visible.sum(1, keepdim=True).expand(-1, lanes)
    own_lane = torch.eye(lanes, dtype=torch.bool, device=device).repeat(len(visible), 1, steps)
    visible = torch.cat([visible[:, None].expand(-1, lanes, -1), own_lane], dim=-1)
    uniforms = uniforms.to(device).view(-1, lanes, steps, 2)
    replies = torch.full(uniforms.shape[:3], -1, device=device)
    rows = torch.arange(len(replies), device=device)
    running = torch.ones_like(prompt_lengths, dtype=torch.bool)
    for step in range(steps):
        chances = uniforms[rows, :, step].flatten(0, 1)
        tokens = model.head.draw(states.flatten(0, 1), chances, sharpness).view(-1, lanes)
        replies[rows, :, step] = tokens.where(running, -1)
        running = running & (step < stops_from[tokens])
        alive = running.any(1).nonzero()[:, 0]
        if step == steps - 1 or len(alive) == 0:
            break
        if len(alive) <= (1 - DROP_SHARE) * len(rows):
            cache.reorder_cache(alive)
            rows, running, tokens = rows[alive], running[alive], tokens[alive]
        mask = visible[rows, :, : width + (step + 1) * lanes]
        states = advance(tokens, prompt_lengths[rows] + step, mask[:, None] if lanes > 1 else mask[:, 0])
    return [[token for token in reply if token >= 0] for reply in replies.flatten(0, 1).tolist()]


def _pad_left(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_side="left")


class _ReservedLayer(DynamicLayer):
    """Writes into space reserved at the start. The stock layer copies the whole cache at each step."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity, self.length = capacity, 0
        self.buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.buffers:
            self.lazy_initialization(keys, values)
            self.buffers = [x.new_empty(*x.shape[:2], self.capacity, x.shape[3]) for x in (keys, values)]
        start, self.length = self.length, self.length + keys.shape[2]
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[:, :, start : self.length] = new
        self.keys, self.values = (buffer[:, :, : self.length] for buffer in self.buffers)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        self.buffers = [buffer.index_select(0, rows) for buffer in self.buffers]
