"""Which prompts train, which check the training, and which are held out.

A prompt's side follows from a hash of its own text and two cuts that the run keeps. So no seed, prefix
or other prompt moves it. One rule comes first: a prompt that has been labeled is for training.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

from preftune.config import Prompts
from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.results import Split

VALIDATION_PROMPTS = 64
ABOVE_ALL_KEYS = "~"
Cuts = tuple[str, str]


class Sides(NamedTuple):
    train: list[str]
    validation: list[str]
    held_out: list[str]
    cuts: Cuts


def unwrap(prompt: str, settings: Prompts) -> str:
    """The text alone, whether or not its source had added the prefix and suffix."""
    # A trailing space would become a token of its own, after which models write badly.
    text = prompt.removeprefix(settings.prefix).strip(" \t")
    suffix = settings.suffix.strip()
    return text.rstrip().removesuffix(suffix).rstrip() if suffix else text


def text_key(prompt: str, settings: Prompts) -> str:
    """Texts that differ only in letter case or spacing share a key."""
    return digest(unwrap(prompt, settings).casefold().split())


def set_aside_keys(split: Split, settings: Prompts) -> set[str]:
    """Of the prompts that must train nothing: as they came, and as they were trimmed."""
    prompts = split.validation + split.held_out
    return {key for prompt in prompts for key in (split.keys[prompt], text_key(prompt, settings))}


def divide(keys: Mapping[str, str], labeled: Set[str], wanted: int, earlier: Cuts | None) -> Sides:
    """`keys` are by prompt. The `earlier` cuts stay, unless they would now starve a side."""
    prompts = sorted(keys, key=keys.__getitem__)
    free = [keys[prompt] for prompt in prompts if prompt not in labeled]
    if len(set(keys.values())) < 2:
        raise PreftuneError("there is only 1 distinct prompt: training and evaluation need at least one each")
    if not free:
        raise PreftuneError("every prompt has been labeled, so none can be held out: add new prompts")

    def by(cuts: Cuts) -> Sides:
        sides = Sides([], [], [], cuts)
        for prompt in prompts:
            if prompt in labeled or cuts[0] < keys[prompt] < cuts[1]:
                sides.train.append(prompt)
            else:
                (sides.held_out if keys[prompt] <= cuts[0] else sides.validation).append(prompt)
        return sides

    held = min(wanted, len(prompts) // 2, len(free))
    checks = min(VALIDATION_PROMPTS, (len(prompts) - held) // 8, len(free) - held)
    fresh = by((free[held - 1], free[-checks] if checks else ABOVE_ALL_KEYS))
    kept = by(earlier) if earlier else fresh
    return (
        kept if all(3 * len(old) >= len(new) for old, new in zip(kept[:3], fresh[:3], strict=True)) else fresh
    )
