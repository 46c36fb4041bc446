"""Pretrained models that read a text whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from preftune.compute.device import Placement
from preftune.compute.memory import reading_tokens
from preftune.data.conversations import as_messages
from preftune.errors import PreftuneError
from preftune.lm.loading import (
    context_length,
    load_config,
    load_model,
    load_tokenizer,
    require_weights,
    round_weights,
)
from preftune.lm.packing import in_batches, masked_mean


class Reader:
    def __init__(self, auto_class: Any, name: str, device: torch.device, revision: str | None = None) -> None:
        self.name, self.tokenizer = name, load_tokenizer(name)
        self.model = load_model(auto_class, name, device, revision=revision)
        self.tokenizer.truncation_side, self.tokenizer.padding_side = "left", "right"
        self.limit = min(self.tokenizer.model_max_length, context_length(self.model.config))
        pad_token = self.tokenizer.pad_token_id
        self.can_pad = pad_token is not None and pad_token == self.model.config.pad_token_id

    @torch.no_grad()
    def read(self, texts: Sequence[str], pool: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """A row for each text, which `pool` makes from a batch's outputs and its attention mask."""
        encoded = self.tokenizer(list(texts), truncation=True, max_length=self.limit)["input_ids"]
        encoded = [ids or [self.tokenizer.eos_token_id] for ids in encoded]

        def read_batch(batch: list[int]) -> Tensor:
            inputs = self.tokenizer.pad(
                {"input_ids": [encoded[i] for i in batch]},
                padding=self.can_pad,
                return_attention_mask=True,
                return_tensors="pt",
            ).to(self.model.device)
            return pool(self.model(**inputs), inputs["attention_mask"])

        budget = reading_tokens(self.model.device) if self.can_pad else 0
        return torch.stack(in_batches(read_batch, [*map(len, encoded)], budget))


def check_encoder(name: str) -> None:
    """Quickly, without loading its weights."""
    try:
        config = load_config(name)
        require_weights(name)
        load_tokenizer(name)
    except PreftuneError as error:
        raise PreftuneError(f"{error} (it is reward.encoder, which may be left empty)") from None
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise PreftuneError(f"reward.encoder must be a text encoder alone, and {name!r} is not")


class SentenceEncoder(Reader):
    """A text's meaning, as the mean of its last states."""

    def __init__(self, name: str, placement: Placement, revision: str | None = None) -> None:
        super().__init__(AutoModel, name, placement.device, revision)
        round_weights(self.model, self.tokenizer, placement)
        self.width = self(["."]).shape[1]

    def __call__(self, texts: Sequence[str]) -> Tensor:
        return self.read(texts, lambda outputs, mask: masked_mean(outputs.last_hidden_state, mask))

    def nearness(self, prompts: Sequence[str], meanings: Tensor) -> Tensor:
        """The cosine between each reply's vector and that of its prompt's last message."""
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        topics = self([as_messages(prompt)[-1]["content"] for prompt in places])
        return torch.cosine_similarity(topics[[places[prompt] for prompt in prompts]], meanings)
