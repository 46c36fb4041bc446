"""Where models run, and in what precision."""

from typing import NamedTuple

import torch
from accelerate import PartialState
from torch import Tensor

from preftune.compute import ranks
from preftune.config import Config
from preftune.errors import PreftuneError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}  # the preferred one first


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    forced: bool = False  # keep `dtype` even for a model that it suits badly


def choose_placement(device: str = "auto", precision: str = "auto") -> Placement:
    """`auto` is accelerate's choice of device, and 16 bits wherever the hardware multiplies them natively."""
    chosen = torch.device("cpu") if device == "cpu" else PartialState().device
    if device not in ("auto", chosen.type):
        raise PreftuneError(f"device is {device!r}, but PyTorch finds no such device here")
    if precision != "auto":
        return Placement(chosen, DTYPES[precision], forced=True)
    everyones = ranks.gathered(_fast_precisions(chosen))
    return Placement(
        chosen, next((DTYPES[p] for p in DTYPES if all(p in own for own in everyones)), torch.float32)
    )


def placement(config: Config) -> Placement:
    return choose_placement(config.device, config.precision)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host, which need not wait for the work that CUDA has queued."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def _fast_precisions(device: torch.device) -> set[str]:
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)  # a T4 is of the 7th
        return {"bf16", "fp16"} if generation >= 8 else {"fp16"} if generation == 7 else set()
    if device.type == "mps":
        return {"bf16"} if torch.backends.mps.is_macos_or_newer(14, 0) else set()
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return {"bf16"} if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else set()
