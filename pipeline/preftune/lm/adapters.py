"""LoRA, through peft. It is slow to import, so only runs that use it do."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from preftune.config import Lora


def add_adapter(model: PreTrainedModel, settings: Lora, seed: int) -> Any:
    """Changes `model` in place and returns peft's wrapper. The new adapter starts with no effect."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM", r=settings.rank, lora_alpha=settings.alpha, target_modules="all-linear"
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for GPT-2 itself
        torch.default_generator.manual_seed(seed)
        return get_peft_model(model, config).eval()


def merge_adapter(model: PreTrainedModel, name: str) -> PreTrainedModel:
    """A saved adapter becomes part of the weights, and so of ρ."""
    from peft import PeftModel

    return PeftModel.from_pretrained(model, name, torch_device="cpu").merge_and_unload()


@contextmanager
def adapter_off(trunk: nn.Module) -> Iterator[None]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [layer for layer in trunk.modules() if isinstance(layer, BaseTunerLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
