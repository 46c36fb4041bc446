"""Warm start: learn to imitate the training prompts' references. The result is ρ from then on."""

from pathlib import Path

from preftune.compute.ranks import Shared
from preftune.config import Config
from preftune.console import progress, say
from preftune.errors import PreftuneError
from preftune.results import Split, WarmStartResult


def warm_start(config: Config, split: Split, folder: Path) -> WarmStartResult:
    examples = [(prompt, split.references[prompt][0]) for prompt in split.train if prompt in split.references]
    if not (examples := examples[: config.warm_start.examples]):
        raise PreftuneError("a warm start needs replies to imitate: name their column in prompts.reference")
    from preftune.tuning.warm_start import fine_tune  # TRL is slow to import

    with progress("Warm start, %", 100) as show:
        loss = Shared(
            fine_tune, config, examples, folder=folder, show=lambda share: show(int(100 * share))
        ).local
    say(f"Warm start: mean loss {loss:.2f} on {len(examples)} examples")
    return WarmStartResult(examples=len(examples), loss=loss)
