"""A causal language model, as sampling and PPO need it."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from preftune.compute.device import Placement
from preftune.config import Lora
from preftune.errors import PreftuneError
from preftune.lm.adapters import adapter_off, add_adapter
from preftune.lm.chat import encode_prompts, end_of_turn
from preftune.lm.loading import load_model, load_tokenizer, round_weights, unfreeze_blocks
from preftune.lm.packing import Group, can_share_prompts, reply_states
from preftune.lm.token_head import TokenHead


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
    has_adapter: bool = False
    is_adapter_off: bool = False

    @classmethod
    def load(
        cls,
        name: str,
        placement: Placement,
        temperature: float,
        *,
        trainable: bool = False,
        template: bool = True,
        lora: Lora | None = None,
        seed: int = 0,
    ) -> Self:
        tokenizer = load_tokenizer(name, template)
        model = load_model(AutoModelForCausalLM, name, placement.device)
        trunk, make_head = model.base_model, head_maker(model, name, temperature)
        if lora and lora.rank:
            add_adapter(model, lora, seed)
        elif trainable:
            unfreeze_blocks(trunk)
        exact = {key: weight.data for key, weight in trunk.named_parameters() if weight.requires_grad}
        round_weights(trunk, tokenizer, placement)
        head, ends = make_head(trunk.dtype), end_tokens(model, tokenizer)
        return cls(trunk, head, tokenizer, ends, can_share_prompts(trunk), exact, bool(lora and lora.rank))

    def trainable_copy(self) -> Self:
        """Weights that are frozen anyway are shared."""
        shared = {id(weight): weight for weight in self.trunk.parameters() if not weight.requires_grad}
        return replace(
            self, trunk=copy.deepcopy(self.trunk, shared), exact_weights=copy.deepcopy(self.exact_weights)
        )

    def frozen_copy(self) -> Self:
        """A copy that training leaves as it is."""
        if self.has_adapter:
            return replace(self, exact_weights={}, is_adapter_off=True)
        frozen = replace(self, exact_weights={}).trainable_copy()
        frozen.trunk.requires_grad_(False)
        return frozen

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        return encode_prompts(self.tokenizer, prompts)

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return self.tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)

    def logprobs(self, groups: Sequence[Group]) -> ReplyLogprobs:
        with adapter_off(self.trunk) if self.is_adapter_off else nullcontext():
            states, tokens, mask = reply_states(self.trunk, groups, share=self.share_prompts)
        states = states[:, :-1]
        real = self.head.logprobs(states[mask], tokens[mask])
        return ReplyLogprobs(real.new_zeros(mask.shape).masked_scatter(mask, real), states, mask)


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    declared = model.generation_config.eos_token_id
    declared = declared if isinstance(declared, list) else [declared]
    return sorted({tokenizer.eos_token_id, *declared, *end_of_turn(tokenizer)} - {None})


def head_maker(model: PreTrainedModel, name: str, temperature: float) -> Callable[[torch.dtype], TokenHead]:
    """Call it before rounding the trunk, to which the output layer may be tied."""
    (scale, cap), layer = _logit_transform(model, name), model.get_output_embeddings()
    return partial(
        TokenHead, layer.weight.data, layer.bias, temperature / scale, cap=cap and cap / temperature
    )


def _logit_transform(model: PreTrainedModel, name: str) -> tuple[float, float | None]:
    """`TokenHead` stands in for all that follows the trunk: a linear layer, a scale and a soft cap."""
    probe = torch.arange(2, device=model.device)[None]
    inputs = {"input_ids": probe, "attention_mask": torch.ones_like(probe), "use_cache": False}
    config = model.config.get_text_config()
    cap, theirs = getattr(config, "final_logit_softcapping", None), model(**inputs).logits
    with suppress(RuntimeError):  # the head takes something other than the trunk's states
        plain = model.get_output_embeddings()(model.base_model(**inputs).last_hidden_state)
        for scale in (1, getattr(config, "logit_scale", None) or 1 / getattr(config, "logits_scaling", 1)):
            ours = cap * (plain * scale / cap).tanh() if cap else plain * scale
            if torch.allclose(ours, theirs, rtol=1e-4, atol=1e-4):
                return scale, cap
    raise PreftuneError(
        f"the model {name!r} has more than a linear layer after its trunk, which is not supported"
    )
