"""From hidden states to tokens: the model's frozen output layer, at a temperature."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from transformers import PreTrainedModel

from preftune.errors import PreftuneError
from preftune.lm import cpu_kernels

BLOCK = 64  # the vocabulary is padded to a multiple of this
CHUNK_ROWS = {"cpu": 256}  # logits exist for this many tokens at a time
ACCELERATOR_CHUNK_ROWS = 4096


class TokenHead:
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        temperature: float,
        dtype: torch.dtype,
        cap: float | None = None,
    ) -> None:
        """With `cap`, the logits after temperature pass through `cap · tanh(· / cap)`."""
        self.cap, self.vocabulary = cap, len(weight)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        padding = -len(weight) % BLOCK
        # GPT-2's logits lie near -100, where bf16 moves in steps of 0.5. Softmax ignores a shift that
        # all tokens share, so removing the mean row changes nothing but the rounding error.
        shifted = (weight - (0 if cap else weight.mean(0))).div_(temperature).to(dtype)
        self.weight = pad(shifted, (0, 0, 0, padding)) if padding else shifted
        self.bias = pad((bias / temperature).to(dtype), (0, padding), value=torch.finfo(dtype).min / 2)
        # In fp32, packing gains too little to pay for a second copy.
        quick = cpu_kernels.quick_linear(self.weight, self.bias, pack=dtype != torch.float32)
        self._linear = quick or partial(linear, weight=self.weight, bias=self.bias)

    def logits(self, states: Tensor) -> Tensor:
        logits = self._linear(states)
        if self.cap:
            logits[:, : self.vocabulary].div_(self.cap).tanh_().mul_(self.cap)
        return logits

    def logprobs(self, states: Tensor, tokens: Tensor) -> Tensor:
        """fp32 log-probabilities of `tokens` [n] after `states` [n, D]."""
        return _TokenLogprobs.apply(states, tokens, self)

    def draw(self, states: Tensor, uniforms: Tensor, sharpness: float = 1) -> Tensor:
        """One token a state, by inverting the cumulative distribution at `uniforms` [n, 2].

        A block is drawn and then a token inside it, which spares a serial sum over the vocabulary.
        `sharpness` divides the temperature.
        """
        logits = self.logits(states)
        blocks = (logits if sharpness == 1 else logits * sharpness).softmax(-1).unflatten(-1, (-1, BLOCK))
        block = _invert(blocks.sum(-1), uniforms[:, 0])
        inside = blocks[torch.arange(len(blocks), device=blocks.device), block]
        return block * BLOCK + _invert(inside, uniforms[:, 1])


def head_maker(model: PreTrainedModel, name: str) -> Callable[..., TokenHead]:
    """It takes a temperature and a dtype. Call this before rounding the trunk, which may be tied to it."""
    (scale, cap), layer = _logit_transform(model, name), model.get_output_embeddings()
    weight, bias = layer.weight.data, layer.bias

    def make(temperature: float, dtype: torch.dtype) -> TokenHead:
        return TokenHead(weight.float(), bias, temperature / scale, dtype, cap and cap / temperature)

    return make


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


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = weights.float().cumsum(-1)
    # 1 - u lies in (0, 1], so an entry of weight 0 is never the first to reach the threshold.
    return (cumulative < (1 - uniforms[:, None]) * cumulative[:, -1:]).sum(-1)


class _TokenLogprobs(torch.autograd.Function):
    """With a frozen head, d log p(y) / d state = W[y] - E[W]. Working that out while the
    probabilities are at hand leaves nothing of the vocabulary's size for the backward pass."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, tokens: Tensor, head: TokenHead) -> Tensor:
        logprobs, slopes = [], []
        size = CHUNK_ROWS.get(states.device.type, ACCELERATOR_CHUNK_ROWS)
        for chunk, chosen in zip(states.split(size), tokens[:, None].split(size), strict=True):
            logits = head.logits(chunk)
            probabilities = logits.softmax(-1)
            # Read off the likeliest token, whose probability cannot underflow.
            log_total = logits.amax(-1).float() - probabilities.amax(-1).float().log()
            logprobs.append(logits.gather(1, chosen)[:, 0].float() - log_total)
            if ctx.needs_input_grad[0]:
                probabilities.scatter_(1, chosen, logprobs[-1].expm1()[:, None].to(states.dtype))
                if head.cap:
                    probabilities *= 1 - (logits / head.cap).clamp(min=-1).square()
                slopes.append(probabilities @ head.weight)
        if slopes:
            ctx.save_for_backward(torch.cat(slopes))
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return (-gradient[:, None] * slopes).to(slopes.dtype), None, None
