"""Where models run, and in what precision."""

from typing import NamedTuple

import torch
from accelerate import PartialState

from preftune.compute import ranks
from preftune.config import Config
from preftune.errors import PreftuneError


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    forced: bool = False  # keep `dtype` even for a model that it suits badly


def choose_placement(device: str = "auto", precision: str = "auto") -> Placement:
    """`auto` is accelerate's choice of device, and bf16 wherever the hardware multiplies it natively."""
    chosen = torch.device("cpu") if device == "cpu" else PartialState().device
    if device not in ("auto", chosen.type):
        raise PreftuneError(f"device is {device!r}, but PyTorch finds no such device here")
    use_bf16 = all(ranks.gathered(_has_fast_bf16(chosen))) if precision == "auto" else precision == "bf16"
    return Placement(chosen, torch.bfloat16 if use_bf16 else torch.float32, precision != "auto")


def placement(config: Config) -> Placement:
    return choose_placement(config.device, config.precision)


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False
