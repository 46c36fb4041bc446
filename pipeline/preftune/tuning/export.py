"""The tuned model as a folder that plain transformers loads."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from preftune.config import Config
from preftune.lm.adapters import add_adapter
from preftune.lm.loading import adapter_base, load_model, load_tokenizer, save_pretrained
from preftune.lm.model import end_tokens


def export_policy(config: Config, trunk_weights: Mapping[str, Tensor], run_folder: Path) -> None:
    """Starts from the base model again, whose frozen weights have not been rounded."""
    base, sampling, folder = config.model, config.sampling, run_folder / "policy"
    model = load_model(AutoModelForCausalLM, base, torch.device("cpu"))
    tokenizer = load_tokenizer(base, sampling.template)
    adapted = add_adapter(model, config.lora, config.seed) if config.lora.rank else None
    for name, weight in trunk_weights.items():
        model.base_model.get_parameter(name).data.copy_(weight)
    if adapted:
        if not adapter_base(base):  # or it would need a base that exists in no folder
            adapted.save_pretrained(run_folder / "adapter", save_embedding_layers=False)
        model = adapted.merge_and_unload()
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
    save_pretrained(folder, model, tokenizer)
