"""Adam on fp32 master weights, with gradient clipping."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from preftune.compute import ranks
from preftune.errors import PreftuneError

BETA2 = 0.999
CACHED_ELEMENTS = 2**20
FP16_SCALE = 1024.0  # of the loss, so that small gradients do not vanish. It falls at each overflow


class MasterAdam:
    """Trains weights of any precision. A bf16 weight is too coarse to take a small step, so it has
    an fp32 master that takes the step and is then rounded into it.

    This calls PyTorch's fused kernel itself, since `torch.optim.Adam` needs all gradients in fp32 at once.
    Epsilon is placed as in TensorFlow's Adam, where a large one damps the first steps.
    """

    def __init__(
        self,
        weights: Iterable[Tensor],
        masters: Iterable[Tensor] | None = None,
        *,
        lr: float,
        max_grad_norm: float = math.inf,
        eps: float = 1e-5,
    ) -> None:
        """`masters` are the weights' exact values. An fp32 weight is its own master."""
        self.lr, self.max_grad_norm, self.eps = lr, max_grad_norm, eps
        self.weights = list(weights)
        self.masters = [
            weight.detach() if weight.dtype == torch.float32 else master.detach().float()
            for weight, master in zip(self.weights, masters or self.weights, strict=True)
        ]
        self._means = [torch.zeros_like(master) for master in self.masters]
        self._squares = [torch.zeros_like(master) for master in self.masters]
        self._sums: dict[int, Tensor] = {}  # of earlier microbatches' gradients
        self._steps = 0
        self._scale = FP16_SCALE if any(weight.dtype == torch.float16 for weight in self.weights) else 1.0
        # On a CPU, each tensor is converted, stepped and rounded while it is still in the cache.
        is_cpu = self.masters[0].is_cpu and sum(map(Tensor.numel, self.masters)) > CACHED_ELEMENTS
        everything = range(len(self.weights))
        self._groups = [[index] for index in everything] if is_cpu else [list(everything)]
        self._scratch = torch.empty(max(map(Tensor.numel, self.masters))) if is_cpu else None

    def backward(self, loss: Tensor) -> None:
        """Microbatches add up in fp32."""
        self._bank_gradients()
        (loss if self._scale == 1 else loss * self._scale).backward()

    @torch.no_grad()
    def step(self) -> float:
        """Apply and clear the gradients, summed over the ranks. Returns their norm before clipping.

        A step whose scaled fp16 gradients overflow is skipped, and gives 0.
        """
        gradients = self._take_gradients()
        norm = _norm(gradients) / self._scale
        if not math.isfinite(norm) and self._scale > 1:
            self._scale /= 4
            return 0
        if not math.isfinite(norm):
            raise PreftuneError("the gradient is not finite: lower the learning rate")
        self._steps += 1
        steps = self.masters[0].new_full((), self._steps)
        factor = (self.max_grad_norm / norm if norm > self.max_grad_norm else 1) / self._scale
        for group in self._groups:
            masters, means, squares = (
                [part[i] for i in group] for part in (self.masters, self._means, self._squares)
            )
            clipped = [self._as_fp32(gradients[index]) for index in group]
            if factor != 1:
                torch._foreach_mul_(clipped, factor)
            torch._fused_adam_(
                masters,
                clipped,
                means,
                squares,
                [],
                [steps] * len(group),
                lr=self.lr,
                beta1=0.9,
                beta2=BETA2,
                weight_decay=0.0,
                eps=self.eps / math.sqrt(1 - BETA2**self._steps),
                amsgrad=False,
                maximize=False,
            )
            self._round_masters(group)
        return norm

    def state_dict(self) -> dict[str, Any]:
        tensors = {"masters": self.masters, "means": self._means, "squares": self._squares}
        return tensors | {"steps": self._steps, "scale": self._scale}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("masters", "means", "squares"):
            for ours, saved in zip(self.state_dict()[name], state[name], strict=True):
                ours.copy_(saved)
        self._steps, self._scale = state["steps"], min(self._scale, state.get("scale", FP16_SCALE))
        self._round_masters(range(len(self.weights)))

    @torch.no_grad()
    def move_towards(self, values: Iterable[Tensor], share: float) -> None:
        """Go `share` of the way to `values`, which may cover only the first weights."""
        for index, value in enumerate(values):
            self.masters[index].lerp_(value.to(self.masters[index]), share)
            self._round_masters([index])

    def forget_momentum(self) -> None:
        torch._foreach_zero_(self._means)

    def _round_masters(self, indices: Iterable[int]) -> None:
        if narrow := [index for index in indices if self.weights[index].dtype != torch.float32]:
            torch._foreach_copy_([self.weights[i] for i in narrow], [self.masters[i] for i in narrow])

    def _as_fp32(self, gradient: Tensor) -> Tensor:
        if self._scratch is None or gradient.dtype == torch.float32:
            return gradient.float()
        return self._scratch[: gradient.numel()].view_as(gradient).copy_(gradient)

    def _bank_gradients(self) -> None:
        for index, weight in enumerate(self.weights):
            if weight.grad is not None:
                before = self._sums.get(index)
                self._sums[index] = weight.grad.float() if before is None else before.add_(weight.grad)
                weight.grad = None

    def _take_gradients(self) -> list[Tensor]:
        """A lone microbatch's stay in their own precision, which spares a full fp32 copy."""
        if self._sums or ranks.size() > 1 or self._scale > 1:
            self._bank_gradients()
        gradients = []
        for index, weight in enumerate(self.weights):
            gradient, weight.grad = self._sums.pop(index, weight.grad), None
            gradients.append(torch.zeros_like(self.masters[index]) if gradient is None else gradient)
        ranks.add_up(*gradients)
        return gradients


def _norm(gradients: list[Tensor]) -> float:
    return float(torch.stack(torch._foreach_norm(gradients)).float().norm())
