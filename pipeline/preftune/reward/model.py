"""r(x, y): a copy of ρ's trunk, features of the reply, and a scalar head.

The paper's one feature vector is the last token's state. With few labels, several views learn faster:
- the mean embedding of the reply's distinct tokens (its words);
- its mean state after the prompt (how it fits);
- the state after the reply alone and a cue that calls for a judgement (what the model would say of it);
- its surface: length, repetition, spelling and the like;
- a sentence encoder's vector (what it means).
"""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel, PreTrainedTokenizerBase

from preftune.compute.device import Placement, choose_placement
from preftune.compute.memory import microbatch_tokens
from preftune.config import Reward
from preftune.data.conversations import Messages, pack
from preftune.data.files import read_json, write_json
from preftune.errors import PreftuneError, first_line
from preftune.lm import loading
from preftune.lm.chat import encode_prompts
from preftune.lm.packing import Group, can_share_prompts, in_batches, masked_mean, reply_states
from preftune.reward.encoder import SentenceEncoder
from preftune.reward.surface import SURFACE_VIEWS, surface

MAX_REPLIES_A_ROW = 8
CUE = '" That is so'


class Views(NamedTuple):
    sizes: list[int]  # which add up to D
    meaning: int = 0  # the size of the last one, if it is a sentence encoder's


class ScalarHead(nn.Module):
    """`gain` and `bias` normalise the reward and are not trained."""

    gain: Tensor
    bias: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))
        self.register_buffer("gain", torch.tensor(1.0))
        self.register_buffer("bias", torch.tensor(0.0))

    def forward(self, features: Tensor) -> Tensor:
        return self.gain * (features @ self.weight) + self.bias


class RewardModel:
    """Call it with prompts and replies as text, so its tokenizer need not be the policy's."""

    def __init__(
        self,
        trunk: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        max_tokens: int,
        cue: list[int],
        encoder: SentenceEncoder | None,
    ) -> None:
        """With no `cue`, it is the paper's model."""
        self.trunk, self.tokenizer, self.cue, self.encoder = trunk, tokenizer, cue, encoder
        self.max_tokens = min(max_tokens, loading.context_length(trunk.config) - len(self.cue))
        width = trunk.get_input_embeddings().embedding_dim
        sizes = [width, width, width, *SURFACE_VIEWS] if cue else [width]
        self.trunk_width = sum(sizes[:3])
        self.views = Views([*sizes, encoder.width], encoder.width) if encoder else Views(sizes)
        self.head = ScalarHead(sum(self.views.sizes)).to(trunk.device)
        self.share_prompts = can_share_prompts(trunk)
        self.batch_tokens = microbatch_tokens(trunk)
        self.exact_weights: list[Tensor] = []  # of the trunk's trainable part, before rounding

    @classmethod
    def untrained(
        cls,
        name: str,
        settings: Reward,
        placement: Placement,
        generator: torch.Generator,
        trainable: bool = True,
        template: bool = True,
    ) -> Self:
        """`full` is the paper's model. The other kinds read only the lower layers."""
        config, is_full = loading.load_config(name), settings.kind == "full"
        if not is_full:
            config.num_hidden_layers = max(1, round(config.num_hidden_layers * settings.depth))
            if getattr(config, "layer_types", None):
                config.layer_types = config.layer_types[: config.num_hidden_layers]
        trunk = loading.load_model(AutoModel, name, placement.device, config)
        tokenizer = loading.load_tokenizer(name, template)
        cue = [] if is_full else tokenizer(CUE, add_special_tokens=False)["input_ids"]
        encoder = SentenceEncoder(settings.encoder, placement) if settings.uses_encoder else None
        model = cls(trunk, tokenizer, settings.max_tokens, cue, encoder)
        if trainable and settings.kind != "head":
            model.exact_weights = [weight.data for weight in loading.unfreeze_blocks(trunk).values()]
        loading.round_weights(trunk, model.tokenizer, placement)
        size = len(model.head.weight)
        model.head.weight.data.copy_(torch.randn(size, generator=generator) / math.sqrt(size + 1))
        return model

    @classmethod
    def load(cls, folder: str | Path, placement: Placement | None = None) -> Self:
        folder, placement = Path(folder), placement or choose_placement()
        settings = read_json(folder / "reward.json")
        trunk = loading.load_model(AutoModel, str(folder), placement.device)
        encoder = SentenceEncoder(str(folder / "encoder"), placement) if settings["encoder"] else None
        model = cls(
            trunk, loading.load_tokenizer(str(folder)), settings["max_tokens"], settings["cue"], encoder
        )
        loading.round_weights(trunk, model.tokenizer, placement)
        try:
            model.head.load_state_dict(load_file(folder / "head.safetensors"))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise PreftuneError(
                f"the reward model in {folder} has no usable head: {first_line(error)}"
            ) from None
        return model

    @torch.no_grad()
    def set_trunk(self, values: Sequence[Tensor]) -> None:
        """Of its trainable part."""
        weights = [weight for weight in self.trunk.parameters() if weight.requires_grad]
        for weight, exact, value in zip(weights, self.exact_weights, values, strict=True):
            weight.copy_(exact.copy_(value))

    def save(self, folder: Path) -> None:
        loading.save_pretrained(folder, self.trunk, self.tokenizer)
        save_file(self.head.state_dict(), folder / "head.safetensors")
        if self.encoder:
            loading.save_pretrained(folder / "encoder", self.encoder.model, self.encoder.tokenizer)
        settings = {"max_tokens": self.max_tokens, "cue": self.cue, "encoder": bool(self.encoder)}
        write_json(folder / "reward.json", settings)

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[str | Messages], completions: Sequence[str | Messages], **ignored: object
    ) -> list[float]:
        """A prompt for each reply. This is also how TRL's trainers call a reward function."""
        texts = [prompt if isinstance(prompt, str) else pack(prompt) for prompt in prompts]
        replies = [reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions]
        return self.head(self.features(texts, replies)).tolist()

    def features(self, prompts: Sequence[str], replies: Sequence[str]) -> Tensor:
        """[N, D], in fp32."""
        pairs = list(zip(prompts, replies, strict=True))
        places = {pair: place for place, pair in enumerate(dict.fromkeys(pairs))}  # votes share questions
        prompts, replies = zip(*places, strict=True)
        views = [self.trunk_features(prompts, replies)]
        views += [surface(prompts, replies).to(self.trunk.device)] if self.cue else []
        views += [self.encoder(replies)] if self.encoder else []
        return torch.cat(views, dim=1)[[places[pair] for pair in pairs]]

    def trunk_features(self, prompts: Sequence[str], replies: Sequence[str]) -> Tensor:
        """The first `trunk_width` features, which are all that tuning the trunk can change."""
        groups = self._encode(prompts, replies)

        def pool(batch: list[int]) -> Sequence[Tensor]:
            return self._pool([groups[i] for i in batch]).split([len(groups[i].replies) for i in batch])

        return torch.cat(in_batches(pool, [*map(self._size, groups)], self.batch_tokens))

    def size(self, prompt: str, replies: Sequence[str]) -> int:
        """In tokens."""
        return sum(map(self._size, self._encode([prompt] * len(replies), replies)))

    def _size(self, group: Group) -> int:
        return group.size + sum(len(reply + self.cue) for reply in group.replies if self.cue)

    def _encode(self, prompts: Sequence[str], replies: Sequence[str]) -> list[Group]:
        """Text over the limit loses its start: candidates differ at their ends."""
        distinct = list(dict.fromkeys(prompts))
        prompt_ids = dict(zip(distinct, encode_prompts(self.tokenizer, distinct), strict=True))
        reply_ids = self.tokenizer(list(replies), add_special_tokens=False, verbose=False)["input_ids"]
        pairs = []
        for prompt, reply in zip(prompts, reply_ids, strict=True):
            ending = reply[-(self.max_tokens - 1) :]
            context = (prompt_ids[prompt] or [self.tokenizer.eos_token_id]) + reply[
                : len(reply) - len(ending)
            ]
            pairs.append((context[len(ending) - self.max_tokens :], ending))
        groups = []
        for context, members in groupby(pairs, key=lambda pair: pair[0]):
            endings = [ending for _, ending in members]
            starts = range(0, len(endings), MAX_REPLIES_A_ROW)
            groups += [Group(context, endings[start : start + MAX_REPLIES_A_ROW]) for start in starts]
        return groups

    def _pool(self, groups: list[Group]) -> Tensor:
        states, tokens, mask = reply_states(self.trunk, groups, share=self.share_prompts)
        if not self.cue:
            return _last(states, mask)
        start = [self.tokenizer.bos_token_id or self.tokenizer.eos_token_id]
        cued = [Group(start, [reply + self.cue for reply in group.replies]) for group in groups]
        cued_states, _, cued_mask = reply_states(self.trunk, cued, share=self.share_prompts)
        is_repeat = (tokens[:, :, None] == tokens[:, None]).tril(-1).any(2)
        words = masked_mean(self.trunk.get_input_embeddings()(tokens), mask & ~is_repeat)
        fit = masked_mean(states[:, 1:], mask).where(mask.any(1, keepdim=True), states[:, 0].float())
        return torch.cat([words, fit, _last(cued_states, cued_mask)], dim=1)


def _last(states: Tensor, mask: Tensor) -> Tensor:
    """An empty reply gets the prompt's last state."""
    return states[torch.arange(len(states), device=mask.device), mask.sum(1)].float()
