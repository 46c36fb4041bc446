"""Replies to text prompts, cut by the paper's rule.

Only the temperature shapes the distribution: a checkpoint's own generation settings are never read.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from preftune.compute import ranks
from preftune.compute.memory import cache_bytes_a_token, cache_room, explaining_memory
from preftune.config import Config, Sampling
from preftune.errors import PreftuneError
from preftune.lm.base import Source
from preftune.lm.cpu_kernels import packed_layers
from preftune.lm.decoding import decode
from preftune.lm.loading import context_length
from preftune.lm.model import LanguageModel
from preftune.lm.packing import Group

BATCH, SMALL_BATCH = {"cuda": 512}, 128  # replies decoded at once
REDRAW_BATCH = 64
REDRAWS = 12
ANCHOR_TOKENS = 4


class Reply(NamedTuple):
    tokens: list[int]  # the actions taken, an end-of-text token included
    text: str
    complete: bool  # it ended by itself or at a cut, and not at the token limit
    is_shown: bool = True  # False when it lacks the cut that the settings ask for


class Sampler:
    def __init__(self, model: LanguageModel, settings: Sampling) -> None:
        self.model, self.settings = model, settings
        self._sharpness = 1.0
        vocabulary = len(model.head.weight)
        self._cut_tokens = set(model.end_tokens)
        if settings.cut_at:
            # By text, not by id: `."` and `...` are tokens of their own.
            texts = model.decode([[token] for token in range(min(len(model.tokenizer), vocabulary))])
            self._cut_tokens |= {token for token, text in enumerate(texts) if settings.cut_at in text}
        stops_from = torch.full((vocabulary,), settings.max_tokens)
        stops_from[sorted(self._cut_tokens)] = settings.cut_after
        stops_from[model.end_tokens] = 0
        self._stops_from = stops_from.to(model.trunk.device)

    @classmethod
    def load(cls, config: Config, source: Source | None = None) -> Self:
        return cls(LanguageModel.of(config, source), config.sampling)

    @classmethod
    def serving(cls, config: Config, source: Source) -> Self:
        """As the model is judged and exported."""
        return cls.load(config, source).at(config.serving_temperature)

    def at(self, temperature: float) -> Self:
        """The same model, drawn from at another temperature. Its log-probabilities stay as they are."""
        other = copy.copy(self)
        other._sharpness = self.settings.temperature / temperature
        return other

    def draw(self, prompts: Sequence[str], count: int, generator: torch.Generator) -> list[list[Reply]]:
        """`count` independent replies to each prompt, complete or not."""
        encoded = self.model.encode(prompts)
        self._require_room(encoded)
        uniforms = torch.rand(len(prompts), count, self.settings.max_tokens, 2, generator=generator)
        by_length = torch.tensor([len(prompt) for prompt in encoded]).argsort(stable=True)
        size = self.prompts_a_batch(max(map(len, encoded)), count)

        def draw_share(indices: Tensor) -> list[list[Reply]]:
            tokens = (
                reply
                for batch in indices.tensor_split(math.ceil(len(indices) / size))
                for reply in decode(
                    self.model,
                    [encoded[i] for i in batch],
                    uniforms[batch],
                    self._stops_from,
                    self._sharpness,
                )
            )
            return [[self._reply(encoded[i], next(tokens)) for _ in range(count)] for i in indices.tolist()]

        with explaining_memory(f"lower sampling.batch (now {size * count})"), packed_layers(self.model.trunk):
            replies = ranks.spread(draw_share, by_length)
        return [replies[place] for place in by_length.argsort().tolist()]

    def redraw_incomplete(
        self, prompts: Sequence[str], replies: Sequence[list[Reply]], generator: torch.Generator
    ) -> list[list[Reply]]:
        """Replace replies that had no place to cut. Some may remain after `REDRAWS` rounds."""
        replies = [list(group) for group in replies]
        for _ in range(REDRAWS):
            gaps = {
                index: slots
                for index, group in enumerate(replies)
                if (slots := [slot for slot, reply in enumerate(group) if not reply.is_shown])
            }
            if not gaps:
                break
            # A few stragglers get many draws at once: a small batch takes as long as a half-full one.
            count = math.ceil(max(sum(map(len, gaps.values())), REDRAW_BATCH) / len(gaps))
            fresh = self.draw([prompts[index] for index in gaps], min(count, 8), generator)
            for (index, slots), group in zip(gaps.items(), fresh, strict=True):
                for slot, reply in zip(slots, (r for r in group if r.is_shown), strict=False):
                    replies[index][slot] = reply
        return replies

    def draw_complete(
        self, prompts: Sequence[str], count: int, generator: torch.Generator
    ) -> list[list[Reply]]:
        return self.redraw_incomplete(prompts, self.draw(prompts, count, generator), generator)

    def groups(self, prompts: Sequence[str], replies: Sequence[list[Reply]]) -> list[Group]:
        """The very tokens that were drawn, ready for their log-probabilities."""
        pairs = zip(self.model.encode(prompts), replies, strict=True)
        return [Group(prompt, [reply.tokens for reply in group]) for prompt, group in pairs]

    def prompts_a_batch(self, longest: int, count: int) -> int:
        trunk = self.model.trunk
        tokens = cache_room(trunk.device) // cache_bytes_a_token(trunk.config, trunk.dtype.itemsize)
        fits = tokens // (longest + count * self.settings.max_tokens)
        usual = min(fits, BATCH.get(trunk.device.type, SMALL_BATCH) // count)
        return max(1, self.settings.batch // count if self.settings.batch else usual)

    def _reply(self, prompt: list[int], tokens: list[int]) -> Reply:
        # Some tokenizers drop a leading space, so the reply is decoded behind the prompt's end.
        anchor = prompt[-ANCHOR_TOKENS:]
        spoken = tokens[:-1] if tokens[-1] in self.model.end_tokens else tokens
        lead, whole = self.model.decode([anchor, anchor + spoken])
        cut_after = self.settings.cut_after if self.settings.cut_at else 0
        complete = tokens[-1] in self._cut_tokens and len(tokens) > cut_after
        return Reply(tokens, whole[len(lead) :], complete, complete or not self.settings.cut_at)

    def _require_room(self, prompts: list[list[int]]) -> None:
        room = context_length(self.model.trunk.config) - self.settings.max_tokens
        for prompt in prompts:
            if not 0 < len(prompt) <= room:
                raise PreftuneError(
                    f"a prompt has {len(prompt)} tokens, and this model takes 1 to {room} "
                    f"beside a reply of {self.settings.max_tokens}"
                )
