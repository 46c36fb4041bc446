"""A causal language model, as sampling and PPO need it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from preftune.compute.device import Placement, placement, sent
from preftune.config import Chat, Config
from preftune.lm.adapters import add_adapter, load_adapter
from preftune.lm.base import Base, Source, copy_sharing_frozen, frozen_base
from preftune.lm.chat import encode_prompts, end_of_turn
from preftune.lm.loading import AS_PUBLISHED, load_model, load_tokenizer, round_weights, unfreeze_blocks
from preftune.lm.packing import Group, can_share_prompts, reply_states
from preftune.lm.token_head import TokenHead, head_maker


class ReplyLogprobs(NamedTuple):
    logprobs: Tensor  # [N, T], 0 after a reply's end
    states: Tensor  # [N, T, D], from which each token was predicted
    mask: Tensor  # [N, T]


@dataclass
class LanguageModel:
    trunk: PreTrainedModel
    head: TokenHead
    tokenizer: PreTrainedTokenizerBase
    end_tokens: list[int]
    share_prompts: bool
    exact_weights: dict[str, Tensor]  # of the trainable part before rounding; empty when frozen
    base: Base | None = None  # under LoRA
    is_adapted: bool = False  # whether it began with a saved adapter
    is_replayable: bool | None = None  # whether a step of decoding can be recorded; None until one is tried

    @classmethod
    def load(
        cls,
        name: str,
        placement: Placement,
        temperature: float,
        *,
        trainable: bool = False,
        chat: Chat = AS_PUBLISHED,
    ) -> Self:
        """With weights of its own."""
        tokenizer = load_tokenizer(name, chat)
        model = load_model(AutoModelForCausalLM, name, placement.device)
        trunk, make_head = model.base_model, head_maker(model, name)
        exact = {key: weight.data for key, weight in unfreeze_blocks(trunk).items()} if trainable else {}
        round_weights(trunk, tokenizer, placement)
        head, ends = make_head(temperature, trunk.dtype), end_tokens(model, tokenizer)
        return cls(trunk, head, tokenizer, ends, can_share_prompts(trunk), exact)

    @classmethod
    def of(
        cls, config: Config, source: Source | None = None, *, trainable: bool = False, temperature: float = 0
    ) -> Self:
        """As the run's settings say, by default `config.model`. With LoRA, only an adapter is its own."""
        (name, adapter), where = source or Source(config.model), placement(config)
        temperature = temperature or config.sampling.temperature
        if not (config.lora.rank or adapter):
            return cls.load(name, where, temperature, trainable=trainable, chat=config.chat)
        tokenizer, base = load_tokenizer(name, config.chat), frozen_base(name, where)
        base.prepare_for_passes()
        trunk = (model := base.view()).base_model
        if adapter:
            load_adapter(model, adapter, trainable)
        elif trainable:
            add_adapter(model, config.lora, config.seed)
        exact = {key: weight.data for key, weight in trunk.named_parameters() if weight.requires_grad}
        for key, weight in trunk.named_parameters():
            if "lora_" in key:
                weight.data = weight.data.to(trunk.dtype)
        head, ends = base.head_at(temperature), end_tokens(model, tokenizer)
        return cls(trunk, head, tokenizer, ends, can_share_prompts(trunk), exact, base, bool(adapter))

    def trainable_copy(self) -> Self:
        """Weights that are frozen anyway are shared."""
        exact = copy.deepcopy(self.exact_weights)
        return replace(self, trunk=copy_sharing_frozen(self.trunk), exact_weights=exact)

    def frozen_copy(self) -> Self:
        """Of the model before any training, which leaves this copy as it is."""
        if self.base and not self.is_adapted:  # a new adapter has no effect, and would only cost time
            return replace(self, trunk=self.base.view().base_model, exact_weights={})
        return replace(self, trunk=copy_sharing_frozen(self.trunk).requires_grad_(False), exact_weights={})

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        return encode_prompts(self.tokenizer, prompts)

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return self.tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)

    def logprobs(self, groups: Sequence[Group]) -> ReplyLogprobs:
        states, tokens, mask = reply_states(self.trunk, groups, share=self.share_prompts)
        states = states[:, :-1]
        # Indexing by the mask would make the host wait for a GPU, once in each direction.
        replies, width = [reply for group in groups for reply in group.replies], mask.shape[1]
        places = [row * width + step for row, reply in enumerate(replies) for step in range(len(reply))]
        real = sent(torch.tensor(places, dtype=torch.long), mask.device)
        values = self.head.logprobs(states.flatten(0, 1).index_select(0, real), tokens.flatten()[real])
        return ReplyLogprobs(
            values.new_zeros(mask.numel()).index_copy(0, real, values).view_as(mask), states, mask
        )


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    declared = model.generation_config.eos_token_id
    declared = declared if isinstance(declared, list) else [declared]
    return sorted({tokenizer.eos_token_id, *declared, *end_of_turn(tokenizer)} - {None})
