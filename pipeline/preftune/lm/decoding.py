"""The decode loop: several replies a prompt, with each prompt computed and cached once.

Where the model allows it, a prompt's replies advance side by side in one row of the cache, hidden
from each other by the attention mask. Otherwise the prompt's cache is copied for each reply.

On a CPU, a step reads only the rows and columns that it needs. On CUDA all steps keep one shape, so
that they can be replayed, and the host only looks now and then whether any reply still runs.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from preftune.compute.replay import Waits, recorded
from preftune.lm.model import LanguageModel
from preftune.lm.packing import WIDTH_STEP, shared_opening

LEAST_SAVING = 64  # tokens, for which it pays to run the prompts' shared opening by itself
DROP_SHARE = 0.25  # finished rows leave the batch once they are this share of it
STEPS_A_LOOK, ACCELERATOR_STEPS_A_LOOK = {"cpu": 1}, 8
RECORDERS = {"cuda": recorded}


@torch.no_grad()
def decode(
    model: LanguageModel, prompts: Sequence[list[int]], uniforms: Tensor, stops_from: Tensor, sharpness: float
) -> list[list[int]]:
    """Draw K replies to each prompt, in order, from `uniforms` [P, K, T, 2].

    A reply ends with the first token drawn at a step of at least `stops_from[token]`, or after T tokens.
    """
    batch, kind = _Batch(model, prompts, uniforms, stops_from, sharpness), model.trunk.device.type
    replay: Callable[[], None] | None = None
    for step in range(1, uniforms.shape[2]):
        if (step - 1) % STEPS_A_LOOK.get(kind, ACCELERATOR_STEPS_A_LOOK) == 0:
            if not len(alive := batch.running.any(1).nonzero()[:, 0]):
                break
            if not replay and len(alive) <= (1 - DROP_SHARE) * len(batch.rows):
                batch.keep(alive)
        if replay:
            replay()
        elif kind in RECORDERS and model.share_prompts and model.is_replayable is not False:
            replay = _step_and_record(batch, RECORDERS[kind])
        else:
            batch.advance(step)
    return [[token for token in reply if token >= 0] for reply in batch.replies.flatten(0, 1).tolist()]


def _step_and_record(batch: "_Batch", record: Callable[..., Callable[[], None]]) -> Callable[[], None] | None:
    """None for a model that reads its own tensors, as some that route among experts do."""
    if batch.model.is_replayable:
        batch.advance()
    else:
        with Waits() as waits:
            batch.advance()
        batch.model.is_replayable = not waits.names
    return record(batch.advance) if batch.model.is_replayable else None


class _Batch:
    """Replies that are being drawn. It begins with their first tokens."""

    def __init__(
        self,
        model: LanguageModel,
        prompts: Sequence[list[int]],
        uniforms: Tensor,
        stops_from: Tensor,
        sharpness: float,
    ) -> None:
        self.model, self.stops_from, self.sharpness = model, stops_from, sharpness
        device, (_, count, steps, _) = model.trunk.device, uniforms.shape
        self.lanes = lanes = count if model.share_prompts else 1  # replies a row
        self.window = _Window()
        states, visible = self._read(prompts, steps * lanes)
        if lanes < count:
            copies = torch.arange(len(prompts), device=device).repeat_interleave(count)
            self.cache.reorder_cache(copies)
            states, visible = states[copies], visible[copies]
        self.width, self.positions = visible.shape[1], visible.sum(1, keepdim=True).repeat(1, lanes)
        self.window.slots = torch.arange(self.width, self.width + lanes, device=device)
        self.visible = pad(visible, (0, _room(self.width, steps * lanes)))[:, None].repeat(1, lanes, 1)
        self.own_lane = torch.eye(lanes, dtype=torch.bool, device=device)[None]
        self.uniforms = uniforms.to(device).view(-1, lanes, steps, 2)
        self.replies = torch.full(self.uniforms.shape[:3], -1, device=device)
        self.rows = torch.arange(len(self.replies), device=device)
        self.step = self.rows.new_zeros(1)
        self.tokens = torch.zeros_like(self.positions)
        self.running = torch.ones_like(self.positions, dtype=torch.bool)
        self._draw(states.expand(-1, lanes, -1))

    def advance(self, steps_taken: int | None = None) -> None:
        """Draws the next tokens. With no count it attends over the whole cache, and so has one shape."""
        window, visible = self.window, self.visible
        window.end = self.width + steps_taken * self.lanes if steps_taken else visible.shape[2]
        visible.index_copy_(2, window.slots, self.own_lane.expand(len(visible), -1, -1))
        mask = visible[:, None, :, : window.end] if self.model.share_prompts else visible[:, 0, : window.end]
        self._draw(self._forward(self.tokens, self.positions, mask))
        self.positions += 1
        window.slots += self.lanes

    def keep(self, alive: Tensor) -> None:
        self.cache.reorder_cache(alive)
        self.rows, self.running, self.tokens = self.rows[alive], self.running[alive], self.tokens[alive]
        self.positions, self.visible = self.positions[alive], self.visible[alive]

    def _read(self, prompts: Sequence[list[int]], room: int) -> tuple[Tensor, Tensor]:
        """Fills the cache. Returns each prompt's last state, and which columns are no padding."""
        trunk, share = self.model.trunk, self.model.share_prompts
        opening = shared_opening(prompts) if share else 0
        opening *= opening * (len(prompts) - 1) >= LEAST_SAVING
        ids = _pad_left([torch.tensor(prompt[opening:]) for prompt in prompts]).to(trunk.device)
        own = _pad_left([torch.ones(len(prompt) - opening, dtype=torch.bool) for prompt in prompts])
        visible = pad(own, (opening, 0), value=True).to(trunk.device)
        positions, capacity = (visible.cumsum(1) - 1).clamp(min=0), visible.shape[1]
        capacity += _room(capacity, room)
        layers = [_ReservedLayer(capacity, self.window) for _ in range(trunk.config.num_hidden_layers)]
        self.cache = Cache(layers=layers) if share else DynamicCache(config=trunk.config)
        # The GPU check runs on transformers 5.17, which has the second name.
        has_new_name = "cache" in inspect.signature(trunk.forward).parameters
        self.keyword = "cache" if has_new_name else "past_key_values"
        if opening:
            self._forward(
                ids.new_tensor([prompts[0][:opening]]), positions[:1, :opening], visible[:1, :opening]
            )
            self.cache.reorder_cache(ids.new_zeros(len(prompts)))
        return self._forward(ids, positions[:, opening:], visible)[:, -1:], visible

    def _forward(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        inputs = {"position_ids": positions, "attention_mask": mask, self.keyword: self.cache}
        return self.model.trunk(input_ids=tokens, **inputs, use_cache=True).last_hidden_state

    def _draw(self, states: Tensor) -> None:
        chances = self.uniforms[self.rows, :, self.step].flatten(0, 1)
        self.tokens.view(-1).copy_(self.model.head.draw(states.flatten(0, 1), chances, self.sharpness))
        self.replies[self.rows, :, self.step] = self.tokens.where(self.running, -1)
        self.running &= self.step < self.stops_from[self.tokens]
        self.step += 1


def _room(width: int, tokens: int) -> int:
    """Columns for this many more tokens. CUDA's attention would pad a mask of another width in each layer."""
    return tokens + -(width + tokens) % (2 * WIDTH_STEP)


def _pad_left(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_side="left")


class _Window:
    """Once the prompts are read: the columns that a step writes, and how many it attends over."""

    slots: Tensor
    end = 0


class _ReservedLayer(DynamicLayer):
    """Writes into space reserved at the start. The stock layer copies the whole cache at each step."""

    def __init__(self, capacity: int, window: _Window) -> None:
        super().__init__()
        self.capacity, self.window, self.length = capacity, window, 0
        self.buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.buffers:
            self.lazy_initialization(keys, values)
            # Zeros, since a masked NaN is still NaN.
            self.buffers = [x.new_zeros(*x.shape[:2], self.capacity, x.shape[3]) for x in (keys, values)]
        start, self.length = self.length, self.window.end or self.length + keys.shape[2]
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            if self.window.end:
                buffer.index_copy_(2, self.window.slots, new)
            else:
                buffer[:, :, start : self.length] = new
        self.keys, self.values = (buffer[:, :, : self.length] for buffer in self.buffers)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        self.buffers = [buffer.index_select(0, rows) for buffer in self.buffers]
