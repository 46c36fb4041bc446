"""Pretrained models and tokenizers, by Hub name or folder. No remote code and no pickles."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.activations import NewGELUActivation
from transformers.utils import cached_file, find_adapter_config_file

from preftune.compute import ranks
from preftune.compute.device import Placement
from preftune.config import Chat
from preftune.data.files import read_json
from preftune.errors import PreftuneError, first_line
from preftune.lm import cpu_kernels
from preftune.lm.adapters import load_adapter
from preftune.lm.chat import add_system_prompt
from preftune.lm.narrow import widen_all_but_linear

PROBE_TEXT = (
    "The ferry left at dawn, and by the time the town woke up, nobody could say who had been on it. "
    "Some thought it was the doctor; others had seen his sister carry two bags down to the pier."
)
ROUNDING_TOLERANCE = 0.05  # in bf16, GPT-2 and SmolLM2 err by 0.01 to 0.02, and pythia-14m by 0.26
AS_PUBLISHED = Chat()
_ONE_AT_A_TIME = threading.RLock()  # loading changes global state, and the playground loads from a thread


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Keeps transformers' progress bars and reports off the terminal: our own errors cover them."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with _ONE_AT_A_TIME:
            yield
    except PreftuneError:
        raise
    except Exception as error:  # the hub, safetensors and tokenizers share no base class
        raise PreftuneError(f"cannot load the model {name!r}: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


class _Entry(NamedTuple):
    base: str | None  # if it is an adapter
    commit: str | None  # if it is a whole model on the Hub


def adapter_base(name: str) -> str | None:
    """The model that `name` adapts, if it is a peft adapter."""
    return _entry(name).base


def hub_revision(name: str) -> str | None:
    """The commit of a Hub model, which names its snapshot in the cache. None for a folder or an adapter."""
    return _entry(name).commit


def _entry(name: str) -> _Entry:
    return _look_up(name) if Path(name).is_dir() else _look_up_once(name)


def _look_up(name: str) -> _Entry:
    with _loading(name):
        if not Path(name, "config.json").is_file() and (adapter := find_adapter_config_file(name)):
            return _Entry(read_json(Path(adapter))["base_model_name_or_path"], None)
        return _Entry(
            None, None if Path(name).is_dir() else Path(cached_file(name, "config.json")).parent.name
        )


_look_up_once = cache(_look_up)  # so a process keeps to one commit
_fetched: set[object] = set()


def _pretrained(auto_class: Any, name: str, revision: str | None = None, **options: Any) -> Any:
    """Only the first time asks the Hub: its answers were a third of a small run's time."""
    key = auto_class, name, (revision := revision or hub_revision(name))
    loaded = auto_class.from_pretrained(
        name, revision=revision, local_files_only=key in _fetched, trust_remote_code=False, **options
    )
    _fetched.add(key)
    return loaded


def load_config(name: str) -> Any:
    with _loading(name):
        return _pretrained(AutoConfig, adapter_base(name) or name)


def load_skeleton(name: str) -> PreTrainedModel:
    """A trunk whose weights have shapes and no values. Its config keeps the checkpoint's dtype."""
    config = load_config(name)
    with _loading(name), torch.device("meta"):
        return AutoModel.from_config(config, dtype=config.dtype or torch.float32)


def keep_layers(config: Any, count: int) -> None:
    config.num_hidden_layers = count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:count]


def load_tokenizer(name: str, chat: Chat = AS_PUBLISHED) -> PreTrainedTokenizerBase:
    config = load_config(name)
    with _loading(name):
        source = name if Path(name, "tokenizer_config.json").is_file() else adapter_base(name) or name
        tokenizer = _pretrained(AutoTokenizer, source, config=config)
    if not chat.template:
        tokenizer.chat_template = None
    if chat.system:
        add_system_prompt(tokenizer, chat.system)
    return tokenizer


def require_weights(name: str) -> None:
    """Fetches them without loading them."""
    with _loading(name):
        if not adapter_base(name):
            try:
                cached_file(name, "model.safetensors")
            except OSError:
                cached_file(name, "model.safetensors.index.json")


def load_model(
    auto_class: Any,
    name: str,
    device: torch.device,
    config: Any = None,
    revision: str | None = None,
    narrow: bool = False,
) -> PreTrainedModel:
    """In fp32, frozen, with dropout off. With `narrow`, linear layers keep the checkpoint's width."""
    with _loading(name):
        if base := adapter_base(name):
            cached_file(name, "adapter_model.safetensors")  # or peft would fall back on a pickle
            whole = AutoModelForCausalLM if auto_class is AutoModel else auto_class
            adapted = load_adapter(load_model(whole, base, torch.device("cpu"), config), name)
            merged = adapted.merge_and_unload()  # so that it is part of ρ
            return (merged.base_model if auto_class is AutoModel else merged).to(device).eval()
        options = {"dtype": "auto" if narrow else torch.float32, "use_safetensors": True, "config": config}
        model, report = _pretrained(auto_class, name, revision, output_loading_info=True, **options)
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
    if narrow:
        widen_all_but_linear(model)
        model.config.dtype = torch.float32
    for module in list(model.modules()):
        for child_name, child in module.named_children():
            if isinstance(child, NewGELUActivation):  # the same function, in one kernel instead of eight
                setattr(module, child_name, nn.GELU(approximate="tanh"))
    return model.to(device).eval().requires_grad_(False)


@torch.no_grad()
def round_weights(trunk: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, placement: Placement) -> None:
    """Convert to the placement's precision, unless that badly changes this model's states.

    Unlike `trunk.to(dtype)`, this leaves buffers such as rotary frequencies exact.
    """
    if placement.dtype == torch.float32:
        return
    probe = torch.tensor([tokenizer(PROBE_TEXT)["input_ids"][: context_length(trunk.config)]])

    def states() -> torch.Tensor:
        ids = probe.to(trunk.device)
        return trunk(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state[0, 1:]

    exact_states, exact_weights = states(), [weight.data for weight in trunk.parameters()]
    for weight in trunk.parameters():
        weight.data = weight.data.to(placement.dtype)
    error = ((exact_states - states()).std(0) / exact_states.std(0)).median().nan_to_num(1)  # fp16 overflows
    if max(ranks.gathered(float(error))) > ROUNDING_TOLERANCE and not placement.forced:
        for weight, exact in zip(trunk.parameters(), exact_weights, strict=True):
            weight.data = exact
    cpu_kernels.install(trunk, trunk.dtype)


def unfreeze_blocks(trunk: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Make all but the embedding tables trainable."""
    tables = {id(module.weight) for module in trunk.modules() if isinstance(module, nn.Embedding)}
    return {name: w.requires_grad_() for name, w in trunk.named_parameters() if id(w) not in tables}


def save_pretrained(
    folder: Path, *parts: PreTrainedModel | PreTrainedTokenizerBase | PreTrainedConfig
) -> None:
    transformers.logging.disable_progress_bar()
    for part in parts:
        part.save_pretrained(folder)


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2048
