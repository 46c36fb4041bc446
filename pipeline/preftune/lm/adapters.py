"""LoRA, through peft. It is slow to import, so only runs that use it do."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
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


def load_adapter(model: PreTrainedModel, name: str | Path, trainable: bool = False) -> Any:
    """As `add_adapter`, with a saved one."""
    from peft import PeftModel

    return PeftModel.from_pretrained(model, str(name), is_trainable=trainable, torch_device="cpu").eval()


def merged_weights(adapted: Any) -> dict[str, Callable[[], Tensor]]:
    """The plain model's weights in fp32, each made only when it is asked for. Tied ones come once."""
    from peft.tuners.lora import LoraLayer

    layers = [layer for layer in adapted.modules() if isinstance(layer, LoraLayer)]
    by_weight = {id(layer.get_base_layer().weight): layer for layer in layers}

    def merged(weight: Tensor) -> Tensor:
        layer = by_weight.get(id(weight))
        return (weight.float() + layer.get_delta_weight("default") if layer else weight.float()).detach()

    tensors = adapted.unload().state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: partial(merged, tensors[name]) for name in reversed(names.values())}
