"""Quicker stand-ins for what PyTorch does slowly on a CPU. They plug into stock modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from preftune.lm.narrow import MAX_PACKED_BYTES, NarrowLinear

ATTENTION = "preftune_sdpa"
QUERY_BLOCK = 96
LEAST_PACKED_ELEMENTS = 1 << 18  # of an fp32 layer. For fewer, a call to oneDNN costs more than it saves
PACKED_FOR_ROWS = 64  # a hint for the layout; any number of rows works


def applies_to(weight: Tensor) -> bool:
    is_supported = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.is_cpu and weight.dtype == torch.bfloat16 and is_supported


def install(trunk: PreTrainedModel, dtype: torch.dtype) -> None:
    """`dtype` is what the trunk computes in."""
    if not applies_to(torch.empty(0, dtype=dtype, device=trunk.device)):
        return
    if trunk.is_backend_compatible() and trunk.config._attn_implementation == "sdpa":
        trunk.config._attn_implementation = ATTENTION
    for module in trunk.modules():
        if isinstance(module, nn.GELU):
            # The exact GELU is 5 times quicker here than its tanh approximation, and within 5e-4 of it.
            module.approximate = "none"


def quick_linear(weight: Tensor, bias: Tensor | None, pack: bool) -> Callable[[Tensor], Tensor] | None:
    """For inference, where oneDNN is quicker: in fp32, 2 to 3 times for the few rows of a decoding step.

    Packing lays the weight out for the matrix units once, instead of at every call.
    """
    has_kernels = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")
    is_large_fp32 = (
        weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= LEAST_PACKED_ELEMENTS
    )
    if not ((has_kernels and is_large_fp32) or (pack and applies_to(weight))):
        return None
    weight = weight.detach()
    weight = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS) if pack else weight
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@contextmanager
def packed_layers(trunk: PreTrainedModel) -> Iterator[None]:
    """A trunk that is being trained is packed for this block only, and a frozen one for good."""
    layers = [layer for layer in trunk.modules() if type(layer) in (nn.Linear, NarrowLinear, Conv1D)]
    pack, replaced = sum(layer.weight.nbytes for layer in layers) <= MAX_PACKED_BYTES, []
    dtype = trunk.get_input_embeddings().weight.dtype
    for layer in layers:
        weight = layer.weight.T if type(layer) is Conv1D else layer.weight
        is_free = "forward" not in vars(layer) and weight.dtype == dtype and (pack or weight.is_contiguous())
        if is_free and (forward := quick_linear(weight, layer.bias, pack)):
            layer.forward = forward
            replaced.append(layer)
    try:
        yield
    finally:
        if any(weight.requires_grad for weight in trunk.parameters()):
            for layer in replaced:
                del layer.forward


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    with torch.no_grad():
        output, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if query.requires_grad:
        key, value = (repeat_kv(part, query.shape[1] // key.shape[1]) for part in (key, value))
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        output = _CausalBackward.apply(query * scale, key, value, attention_mask, output)
    return output, None


class _CausalBackward(torch.autograd.Function):
    """Gives attention's output a backward pass of plain matrix products, a block of queries at a time."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, output: Tensor
    ) -> Tensor:
        ctx.save_for_backward(query, key.contiguous(), value.contiguous(), mask)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, visible = ctx.saved_tensors
        length, gradient = query.shape[2], gradient.transpose(1, 2)
        if visible is None:
            visible = torch.ones(length, length, dtype=torch.bool).tril()
        penalty = torch.zeros_like(visible, dtype=query.dtype).masked_fill_(~visible, -1e30)
        key = key - key.mean(2, keepdim=True)  # softmax ignores this shift, and smaller scores round better
        to_query, to_key, to_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for start in range(0, length, QUERY_BLOCK):
            end = start + QUERY_BLOCK
            rows, seen = (..., slice(start, end), slice(None)), (..., slice(end), slice(None))
            queries, outer = query[rows].contiguous(), gradient[rows].contiguous()
            keys, values = key[seen].contiguous(), value[seen].contiguous()
            weights = (queries @ keys.mT).add_(penalty[..., start:end, :end]).softmax(-1)
            to_scores = torch._softmax_backward_data(outer @ values.mT, weights, -1, weights.dtype)
            to_query[rows] = to_scores @ keys
            to_key[seen].add_(to_scores.mT @ queries)
            to_value[seen].add_(weights.mT @ outer)
        return to_query, to_key, to_value, None, None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
