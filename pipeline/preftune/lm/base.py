"""The frozen model under a LoRA run. π, ρ and the reward head all read one copy of its weights."""

import copy
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from preftune.compute import ranks
from preftune.compute.device import Placement
from preftune.compute.memory import return_freed_memory
from preftune.lm import loading
from preftune.lm.narrow import pack_narrow_layers
from preftune.lm.token_head import head_maker


class Source(NamedTuple):
    """A model's Hub name or folder, and an adapter of the run's own that goes on it."""

    name: str
    adapter: Path | None = None


class Base:
    """Hold on to it for as long as a view of it is in use."""

    def __init__(self, name: str, placement: Placement, revision: str | None) -> None:
        self.name, self._is_packed = name, False
        self._model = loading.load_model(
            AutoModelForCausalLM, name, placement.device, revision=revision, narrow=True
        )
        make_head, trunk = head_maker(self._model, name), self._model.base_model
        loading.round_weights(trunk, loading.load_tokenizer(name), placement)
        return_freed_memory(trunk)
        self.head_at = cache(partial(make_head, dtype=trunk.dtype))  # takes a temperature

    def prepare_for_passes(self) -> None:
        """Worth its seconds only if the model is to run, which an export's is not."""
        if not self._is_packed and self._model.base_model.dtype == torch.float32:
            pack_narrow_layers(self._model.base_model)
        self._is_packed = True

    def view(self) -> PreTrainedModel:
        """Modules of its own, to which an adapter can be added, around the shared weights."""
        return copy_sharing_frozen(self._model)

    def lower_trunk(self, depth: int) -> PreTrainedModel:
        """A view that ends after this many layers."""
        self.prepare_for_passes()
        trunk = self.view().base_model
        for module in trunk.modules():
            if isinstance(module, nn.ModuleList) and len(module) == trunk.config.num_hidden_layers:
                del module[depth:]
                break
        loading.keep_layers(trunk.config, depth)
        return trunk


_in_use: WeakValueDictionary[object, Base] = WeakValueDictionary()


def frozen_base(name: str, placement: Placement, revision: str | None = None) -> Base:
    """The one that is in use already, if there is one."""
    revision = revision or loading.hub_revision(name)
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    key = name, placement, revision, *((file.name, file.stat().st_ctime_ns) for file in files)
    base = _in_use.get(key)
    if not all(ranks.gathered(base is not None)) or base is None:  # ranks load together
        base = _in_use[key] = Base(name, placement, revision)
    return base


def copy_sharing_frozen[Model: nn.Module](model: Model) -> Model:
    return copy.deepcopy(model, {id(w): w for w in model.parameters() if not w.requires_grad})
