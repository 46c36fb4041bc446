"""The tuned model as a folder that plain transformers loads."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from preftune.config import Config
from preftune.lm.adapters import add_adapter
from preftune.lm.loading import adapter_base, load_model, load_tokenizer, save_pretrained
from preftune.lm.model import end_tokens


def export_policy(config: Config, trunk_weights: Mapping[str, Tensor], run_folder: Path) -> None:
    sampling, tokenizer = config.sampling, load_tokenizer(config.model, config.sampling.template)
    # An adapter of an adapter would need a base that exists in no folder.
    adapter = None if adapter_base(config.model) else run_folder / "adapter"
    model = tuned_model(config, trunk_weights, adapter)
    before = model.generation_config
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=sampling.temperature,
        top_k=0,
        max_new_tokens=sampling.max_tokens,
        bos_token_id=before.bos_token_id,
        eos_token_id=end_tokens(model, tokenizer) or None,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )
    save_pretrained(run_folder / "policy", model, tokenizer)


def tuned_model(
    config: Config, trunk_weights: Mapping[str, Tensor], adapter: Path | None, revision: str | None = None
) -> PreTrainedModel:
    """Starts from the base model again, whose frozen weights have not been rounded.

    With LoRA, the adapter is saved in `adapter` before it is merged.
    """
    model = load_model(AutoModelForCausalLM, config.model, torch.device("cpu"), revision=revision)
    adapted = add_adapter(model, config.lora, config.seed) if config.lora.rank else None
    for name, weight in trunk_weights.items():
        model.base_model.get_parameter(name).data.copy_(weight)
    if adapted and adapter:
        adapted.save_pretrained(adapter, save_embedding_layers=False)
    return adapted.merge_and_unload() if adapted else model
