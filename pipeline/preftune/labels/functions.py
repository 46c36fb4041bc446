"""A user's Python function, `module:name`, as a scorer of replies."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from preftune.data.conversations import as_text
from preftune.errors import PreftuneError, first_line
from preftune.labels.scorers import Scorer, describe_sample


def load_function(reference: str) -> Scorer:
    """The function takes a prompt and a reply, and returns a number: higher is better."""
    place, name = _split(reference)
    if place.is_absolute() and str(place.parent) not in sys.path:
        sys.path.append(str(place.parent))
    try:
        function = getattr(importlib.import_module(place.name), name)
    except Exception as error:
        raise PreftuneError(f"cannot load the function {reference!r}: {first_line(error)}") from error

    def score_one(prompt: str, reply: str) -> float:
        try:
            return float(function(as_text(prompt), reply))
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise PreftuneError(f"{name} failed on {describe_sample(prompt, reply)}: {cause}") from error

    def score(prompts: Sequence[str], replies: Sequence[str]) -> list[float]:
        return list(map(score_one, prompts, replies))

    return score


def function_source(reference: str) -> str:
    """The text of the user's own module, read without running it. Empty for an installed module."""
    place, _ = _split(reference)
    stem = place.parent.joinpath(*place.name.split("."))
    files = [stem.with_suffix(".py"), stem / "__init__.py"] if place.is_absolute() else []
    return "".join(file.read_text(encoding="latin-1") for file in files if file.is_file())


def _split(reference: str) -> tuple[Path, str]:
    """A run's config puts the folder of the user's module in front of its name."""
    module, _, name = reference.rpartition(":")
    if not module or not name.isidentifier():
        raise PreftuneError(f"a function is written module:name, not {reference!r}")
    return Path(module), name
