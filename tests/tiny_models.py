"""Tiny random models with a tokenizer of their own, so that no test downloads anything."""

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from preftune.data.prompt_sources import SHIPPED

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.08}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ ' ' if m.role != 'assistant' }}{{ m.content }}<turn>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
ARCHITECTURES = {
    "gpt2": {"n_positions": 1024, "resid_pdrop": 0.5, "embd_pdrop": 0.5, "attn_pdrop": 0.5},
    "llama": {"intermediate_size": 64, "num_key_value_heads": 1},
    "gpt_neox": {"intermediate_size": 64},
    "mistral": {"intermediate_size": 64, "num_key_value_heads": 1, "sliding_window": 6},
}


def save_tiny_model(folder, architecture="gpt2", vocabulary=400, auto_class=None, chat=False, **config):
    special = ["<end>", "<turn>"] if chat else ["<end>"]
    trainer = ByteLevelBPETokenizer()
    text = [*SHIPPED["story-openings"].read_text().splitlines(), *['Go."'] * 500]
    trainer.train_from_iterator(text, vocab_size=vocabulary, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trainer._tokenizer, eos_token="<end>")
    tokenizer.chat_template = TEMPLATE if chat else None
    settings = SHAPE | ARCHITECTURES.get(architecture, {}) | {"bos_token_id": 0, "eos_token_id": 0} | config
    torch.manual_seed(0)
    model = (auto_class or transformers.AutoModelForCausalLM).from_config(
        transformers.AutoConfig.for_model(architecture, vocab_size=vocabulary, **settings)
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
