"""fp32 arithmetic on frozen weights that stay in their 16 bits: the same results in half the memory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

CPU_ROWS = 512  # widened at a time, so that they are used while still in the cache
MAX_PACKED_BYTES = 1 << 30  # packing makes a second copy


def widen_all_but_linear(model: nn.Module) -> None:
    """An output layer that is tied to the embedding table is widened with it."""
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.is_floating_point() and (type(module), name) != (nn.Linear, "weight"):
                tensor.data = tensor.data.float()
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.dtype != torch.float32:
            module.__class__ = NarrowLinear


def pack_narrow_layers(trunk: nn.Module) -> None:
    """For FBGEMM, which widens fp16 in its registers: up to 5 times as fast. Views share the packed copy.

    fp16 holds a bf16 weight to within 3e-8.
    """
    weights = [layer.weight for layer in trunk.modules() if type(layer) is NarrowLinear]
    is_small = sum(weight.nbytes for weight in weights) <= MAX_PACKED_BYTES
    if is_small and "fbgemm" in torch.backends.quantized.supported_engines:
        for weight in weights:
            if weight.is_cpu and weight.abs().max() <= torch.finfo(torch.float16).max / 2:
                vars(weight)["packed"] = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)


class NarrowLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == self.weight.dtype:
            return super().forward(input)
        output = widened_product(input.reshape(-1, self.in_features), self.weight)
        output = output.unflatten(0, input.shape[:-1])
        return output if self.bias is None else output + self.bias


def widened_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.float().T`, for a frozen `weight`."""
    return _WidenedProduct.apply(inputs, weight)


class _WidenedProduct(torch.autograd.Function):
    """Autograd would keep each widened weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        if (packed := vars(weight).get("packed")) is not None:
            return torch.ops.quantized.linear_dynamic_fp16(inputs, packed)
        # With few inputs, CPUs multiply much faster in this order.
        outputs = inputs.new_empty(len(weight), len(inputs))
        for rows, block in _widened(weight):
            torch.mm(block, inputs.T, out=outputs[rows])
        return outputs.T.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        total = gradient.new_zeros(len(gradient), weight.shape[1])
        for rows, block in _widened(weight):
            total.addmm_(gradient[:, rows], block)
        return total, None


def _widened(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each block takes the place of the one before."""
    size = CPU_ROWS if weight.is_cpu else len(weight)
    space = torch.empty_like(weight[:size], dtype=torch.float32)
    for start in range(0, len(weight), size):
        block = weight[rows := slice(start, start + size)]
        yield rows, space[: len(block)].copy_(block)
