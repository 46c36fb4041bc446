"""Trained weights as folders that plain transformers and peft load."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from preftune.compute.device import Placement
from preftune.config import Config
from preftune.data.files import write_json
from preftune.lm.adapters import add_adapter, merged_weights
from preftune.lm.base import frozen_base
from preftune.lm.loading import adapter_base, load_model, load_tokenizer, save_pretrained
from preftune.lm.model import end_tokens

EXACT = Placement(torch.device("cpu"), torch.float32)
SHARD_BYTES = 1 << 30


class Export:
    """Starts from the model `name` again, since training may have rounded its frozen weights."""

    def __init__(
        self, config: Config, name: str, trunk_weights: Mapping[str, Tensor], revision: str | None = None
    ) -> None:
        self.config, self.name, self.adapted = config, name, None
        if config.lora.rank:
            self.model = frozen_base(name, EXACT, revision).view()
            self.adapted = add_adapter(self.model, config.lora, config.seed)
        else:
            self.model = load_model(AutoModelForCausalLM, name, EXACT.device, revision=revision)
        for key, weight in trunk_weights.items():
            self.model.base_model.get_parameter(key).data.copy_(weight)

    def as_warm_start(self, folder: Path) -> None:
        """With LoRA, only the adapter, which PPO goes on to train."""
        if self.adapted:
            self.adapted.save_pretrained(folder, save_embedding_layers=False)
        else:
            save_pretrained(folder, self.model, load_tokenizer(self.name))

    def as_policy(self, run_folder: Path) -> None:
        config, folder = self.config, run_folder / "policy"
        tokenizer = load_tokenizer(self.name, config.chat)
        # An adapter of an adapter would need a base that exists in no folder.
        if self.adapted and not adapter_base(self.name):
            self.adapted.save_pretrained(run_folder / "adapter", save_embedding_layers=False)
            save_pretrained(run_folder / "adapter", tokenizer)
        self.model.generation_config = GenerationConfig(
            do_sample=True,
            temperature=config.serving_temperature,
            top_k=0,
            max_new_tokens=config.sampling.max_tokens,
            bos_token_id=self.model.generation_config.bos_token_id,
            eos_token_id=end_tokens(self.model, tokenizer) or None,
            pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        )
        self.whole(folder)
        save_pretrained(folder, tokenizer)

    def whole(self, folder: Path) -> None:
        """In fp32: an adapter's changes are too small for bf16 to hold. This uses up the adapter."""
        if self.adapted:
            _save_in_shards(self.model, merged_weights(self.adapted), folder)
        else:
            save_pretrained(folder, self.model)


def _save_in_shards(model: PreTrainedModel, makers: dict[str, Callable[[], Tensor]], folder: Path) -> None:
    """As `save_pretrained` would, but with only one shard in memory."""
    shards: list[list[str]] = [[]]
    sizes = {name: 4 * tensor.numel() for name, tensor in model.state_dict().items() if name in makers}
    for name, size in sizes.items():
        if shards[-1] and sum(map(sizes.__getitem__, shards[-1])) + size > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    index: dict[str, Any] = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": {}}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        save_file({name: makers[name]().contiguous() for name in names}, folder / file, {"format": "pt"})
        index["weight_map"] |= dict.fromkeys(names, file)
    if shards[1:]:
        write_json(folder / "model.safetensors.index.json", index)
