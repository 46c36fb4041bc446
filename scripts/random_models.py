"""Random weights in the shapes of real models, for machines with no network."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, GPT2Config, PreTrainedTokenizerFast

from preftune.data.prompt_sources import SHIPPED


def random_gpt2(folder: Path) -> str:
    return _save(folder, AutoModelForCausalLM, GPT2Config(bos_token_id=0, eos_token_id=0))


def random_encoder(folder: Path) -> str:
    """The default encoder's layers, with a smaller table of words."""
    return _save(folder, AutoModel, BertConfig(hidden_size=384, intermediate_size=1536, pad_token_id=0))


def _save(folder: Path, auto_class: Any, config: Any) -> str:
    """With a tokenizer of whole words, so that any reply keeps its length when it is read back."""
    words = SHIPPED["story-openings"].read_text("utf-8").split()
    vocabulary = list(dict.fromkeys(["<end>", *words, *(f"w{n}" for n in range(config.vocab_size))]))
    tokenizer = Tokenizer(
        models.WordLevel({w: n for n, w in enumerate(vocabulary[: config.vocab_size])}, "<end>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>").save_pretrained(
        folder
    )
    auto_class.from_config(config).save_pretrained(folder)
    return str(folder)
