"""Warm start: learn to imitate good replies. The result is ρ from then on."""

from pathlib import Path

from preftune.compute.ranks import Shared
from preftune.config import Config
from preftune.console import progress, say
from preftune.errors import PreftuneError
from preftune.labels.store import Example
from preftune.results import Split, WarmStartResult
from preftune.tuning.export import Export
from preftune.tuning.warm_start import fine_tune


def warm_start(config: Config, split: Split, taught: list[Example], folder: Path) -> WarmStartResult:
    """From the replies that people wrote, picked or brought, and the training prompts' references."""
    references = [Example(p, split.references[p][0]) for p in split.train if p in split.references]
    if not (examples := (taught + references)[: config.warm_start.examples]):
        raise PreftuneError(
            "a warm start needs replies to imitate: import some, or name their column in prompts.reference"
        )
    with progress("Warm start, %", 100) as show:
        weights, loss = Shared(fine_tune, config, examples, show=lambda share: show(int(100 * share))).local
    Export(config, config.model, weights).as_warm_start(folder)
    say(f"Warm start: mean loss {loss:.2f} on {len(examples)} examples")
    return WarmStartResult(examples=len(examples), loss=loss, taught=min(len(taught), len(examples)))
