"""r(x, y): the untuned model's trunk, features of the reply, and a scalar head.

The paper's one feature vector is the last token's state. With few labels, several views learn faster:
- the mean embedding of the reply's distinct tokens (its words);
- its mean state after the prompt (how it fits);
- the state after the reply and a cue that calls for a judgement (what the model would say of it);
- its surface: length, repetition, spelling and the like;
- a sentence encoder's vector (what it means);
- with `relevance`, how near that lies to the prompt's, and how much longer it is than the accepted replies.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AutoModel, PreTrainedModel, PreTrainedTokenizerBase

from preftune.compute import ranks
from preftune.compute.device import Placement, choose_placement
from preftune.compute.memory import reading_tokens
from preftune.config import Chat, Reward
from preftune.data.conversations import Messages, pack
from preftune.data.files import read_json, write_json
from preftune.errors import PreftuneError, first_line
from preftune.labels.store import Example
from preftune.lm import loading
from preftune.lm.base import Base, frozen_base
from preftune.lm.chat import after_reply, encode_prompts
from preftune.lm.packing import Group, ReplyStates, can_share_prompts, in_batches, masked_mean, reply_states
from preftune.reward.encoder import SentenceEncoder
from preftune.reward.norms import Norms
from preftune.reward.pointers import Pointer
from preftune.reward.surface import SURFACE_VIEWS, surface

MAX_REPLIES_A_ROW = 8
CUE = '" That is so'
QUESTION = "Good reply? Yes or no."  # the cue, for a chat model that reads for relevance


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


class Reading(NamedTuple):
    """How a reward model reads a reply."""

    max_tokens: int
    cue: list[int]  # empty for the paper's model
    relevance: bool = (
        False  # the cue follows the reply in its conversation, and the encoder reads the prompt too
    )
    norms: Sequence[Any] = ()


class RewardModel:
    """Call it with prompts and replies as text, so its tokenizer need not be the policy's."""

    def __init__(
        self,
        trunk: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        reading: Reading,
        encoder: SentenceEncoder | None,
        base: Base | None = None,
    ) -> None:
        """`base` is given if the trunk is a view of it."""
        self.trunk, self.tokenizer, self.encoder, self.base = trunk, tokenizer, encoder, base
        self.cue, self.norms = reading.cue, Norms(*reading.norms)
        self.relevance = bool(reading.relevance and reading.cue)
        self.max_tokens = min(reading.max_tokens, loading.context_length(trunk.config) - len(self.cue))
        width = trunk.get_input_embeddings().embedding_dim
        sizes = [width, width, width, *SURFACE_VIEWS] if self.cue else [width]
        self.trunk_width = sum(sizes[:3])
        sizes += [1] * self.relevance
        self.views = Views(sizes)
        if encoder:
            self.views = Views([*sizes, *[1] * self.relevance, encoder.width], encoder.width)
        self.head = ScalarHead(sum(self.views.sizes)).to(trunk.device)
        self.share_prompts = can_share_prompts(trunk)
        self.batch_tokens = reading_tokens(trunk.device)
        self.exact_weights: list[Tensor] = []  # of the trunk's trainable part, before rounding

    @classmethod
    def untrained(
        cls,
        name: str,
        settings: Reward,
        placement: Placement,
        generator: torch.Generator,
        trainable: bool = True,
        chat: Chat = loading.AS_PUBLISHED,
        may_share: bool = False,
    ) -> Self:
        """`full` is the paper's model. The other kinds read only the lower layers.

        With `may_share`, a trunk that stays frozen is a view of the base that the policy is on.
        """
        config, tokenizer = loading.load_config(name), loading.load_tokenizer(name, chat)
        is_full, trainable = settings.kind == "full", trainable and settings.kind != "head"
        if not is_full:
            loading.keep_layers(config, max(1, round(config.num_hidden_layers * settings.depth)))
        if base := frozen_base(name, placement) if may_share and not trainable else None:
            trunk, exact = base.lower_trunk(config.num_hidden_layers), []
        else:
            trunk = loading.load_model(AutoModel, name, placement.device, config)
            exact = [weight.data for weight in loading.unfreeze_blocks(trunk).values()] if trainable else []
            loading.round_weights(trunk, tokenizer, placement)
        cue = after_reply(tokenizer, QUESTION) if settings.relevance and tokenizer.chat_template else CUE
        tokens = [] if is_full else tokenizer(cue, add_special_tokens=False)["input_ids"]
        encoder = SentenceEncoder(settings.encoder, placement) if settings.uses_encoder else None
        model = cls(trunk, tokenizer, Reading(settings.max_tokens, tokens, settings.relevance), encoder, base)
        model.exact_weights, size = exact, len(model.head.weight)
        model.head.weight.data.copy_(torch.randn(size, generator=generator) / math.sqrt(size + 1))
        return model

    @classmethod
    def load(cls, folder: str | Path, placement: Placement | None = None) -> Self:
        folder, placement = Path(folder), placement or choose_placement()
        saved, tokenizer = read_json(folder / "reward.json"), loading.load_tokenizer(str(folder))
        base = encoder = None
        if "base" in saved:
            pointer = Pointer(**saved["base"])
            base = frozen_base(pointer.found_from(folder), placement, pointer.revision)
            trunk = base.lower_trunk(loading.load_config(str(folder)).num_hidden_layers)
        else:
            trunk = loading.load_model(AutoModel, str(folder), placement.device)
            loading.round_weights(trunk, tokenizer, placement)
        if saved["encoder"] is True:
            encoder = SentenceEncoder(str(folder / "encoder"), placement)
        elif saved["encoder"]:
            encoder = SentenceEncoder(saved["encoder"]["name"], placement, saved["encoder"]["revision"])
        reading = Reading(**{key: saved[key] for key in Reading._fields if key in saved})
        model = cls(trunk, tokenizer, reading, encoder, base)
        try:
            model.head.load_state_dict(load_file(folder / "head.safetensors"))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise PreftuneError(
                f"the reward model in {folder} has no usable head: {first_line(error)}"
            ) from None
        return model

    def learn_norms(self, accepted: Sequence[Example]) -> None:
        """Before the head is fitted."""
        if self.relevance:
            (prompts, replies), encoder = zip(*accepted, strict=True), self.encoder
            nearness = encoder.nearness(prompts, encoder(replies)).tolist() if encoder else []
            self.norms = ranks.gathered(Norms.of(replies, nearness))[0]

    @torch.no_grad()
    def set_trunk(self, values: Sequence[Tensor]) -> None:
        """Of its trainable part."""
        weights = [weight for weight in self.trunk.parameters() if weight.requires_grad]
        for weight, exact, value in zip(weights, self.exact_weights, values, strict=True):
            weight.copy_(exact.copy_(value))

    def save(self, folder: Path, home: Path | None = None) -> None:
        """Without a shared base or an encoder from the Hub. `home` is where the folder is to lie."""
        home, saved = home or folder, Reading(self.max_tokens, self.cue, self.relevance, self.norms)._asdict()
        loading.save_pretrained(folder, self.trunk.config if self.base else self.trunk, self.tokenizer)
        save_file(self.head.state_dict(), folder / "head.safetensors")
        saved |= {"base": Pointer.to(self.base.name, home)._asdict()} if self.base else {}
        saved["encoder"] = bool(self.encoder)
        if self.encoder and Path(self.encoder.name).is_dir():
            loading.save_pretrained(folder / "encoder", self.encoder.model, self.encoder.tokenizer)
        elif self.encoder:
            saved["encoder"] = Pointer.to(self.encoder.name, home)._asdict()
        write_json(folder / "reward.json", saved)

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
        views += self._wider_views(prompts, replies)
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
        again = sum(map(len, group.replies)) if self.cue and not self.relevance else 0
        return group.size + again + len(group.replies) * len(self.cue)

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

    def _wider_views(self, prompts: Sequence[str], replies: Sequence[str]) -> list[Tensor]:
        """Those that follow the surface."""
        views = [self.norms.excess_length(replies).to(self.trunk.device)] * self.relevance
        if self.encoder:
            meaning = self.encoder(replies)
            if self.relevance:
                views.append(self.encoder.nearness(prompts, meaning).clamp(max=self.norms.nearness)[:, None])
            views.append(meaning)
        return views

    def _pool(self, groups: list[Group]) -> Tensor:
        if self.relevance:
            states, tokens, cued = self._read_with_cue(groups)
            verdict, mask = _last(states, cued), pad(cued[:, len(self.cue) :], (0, len(self.cue)))
        else:
            states, tokens, mask = reply_states(self.trunk, groups, share=self.share_prompts)
            if not self.cue:
                return _last(states, mask)
            start = [self.tokenizer.bos_token_id or self.tokenizer.eos_token_id]
            alone = self._read_with_cue([Group(start, group.replies) for group in groups])
            verdict = _last(alone.states, alone.mask)
        is_repeat = (tokens[:, :, None] == tokens[:, None]).tril(-1).any(2)
        words = masked_mean(self.trunk.get_input_embeddings()(tokens), mask & ~is_repeat)
        fit = masked_mean(states[:, 1:], mask).where(mask.any(1, keepdim=True), states[:, 0].float())
        return torch.cat([words, fit, verdict], dim=1)

    def _read_with_cue(self, groups: list[Group]) -> ReplyStates:
        cued = [Group(prompt, [reply + self.cue for reply in replies]) for prompt, replies in groups]
        return reply_states(self.trunk, cued, share=self.share_prompts)


def _last(states: Tensor, mask: Tensor) -> Tensor:
    """An empty reply gets the prompt's last state."""
    return states[torch.arange(len(states), device=mask.device), mask.sum(1)].float()
