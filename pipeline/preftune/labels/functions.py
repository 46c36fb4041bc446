"""A user's Python function as a scorer of replies: named as `module:name`, or handed over as it is."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

from preftune.config import CALLABLE
from preftune.data.conversations import as_text
from preftune.errors import PreftuneError, first_line
from preftune.labels.function_files import own_modules, split_reference
from preftune.labels.scorers import Scorer, describe_sample

Function = Callable[[str, str], float]  # of a prompt and a reply: higher is better
_IMPORTS = threading.RLock()  # the playground scores from a thread


def load_function(reference: str, given: Function | None = None) -> Scorer:
    """`given` is the callable that `reference` stands for, if it stands for one."""
    place, name = split_reference(reference)
    if reference.startswith(CALLABLE) and not given:
        raise PreftuneError(
            f"the function {name} was a Python callable, which a run cannot store: "
            "pass it to Run.create again, or name it as module:name"
        )
    imports = _own_imports(place) if place.is_absolute() else nullcontext
    with imports(), _blaming(lambda: f"cannot load the function {reference!r}"):
        function = given or getattr(importlib.import_module(place.name), name)

    def score_one(prompt: str, reply: str) -> float:
        with _blaming(lambda: f"{name} failed on {describe_sample(prompt, reply)}"):
            return float(function(as_text(prompt), reply))

    def score(prompts: Sequence[str], replies: Sequence[str]) -> list[float]:
        with imports():
            return list(map(score_one, prompts, replies))

    return score


@contextmanager
def _blaming(what: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # an exit with status 0 would pass for a finished run
        raise PreftuneError(f"{what()}: {type(error).__name__}: {first_line(error)}") from error


def _own_imports(place: Path) -> Callable[[], AbstractContextManager[None]]:
    """A context in which the user's modules are those in this folder, as their files are now.

    Python would otherwise hand back whichever module of the same name it had imported first.
    """
    tops, ours = {name.partition(".")[0] for name in own_modules(place)}, dict[str, ModuleType]()

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    @contextmanager
    def imports() -> Iterator[None]:
        with _IMPORTS:
            others, was_off = take_out(), sys.dont_write_bytecode
            sys.modules.update(ours)
            sys.path.insert(0, str(place.parent))
            sys.dont_write_bytecode = True  # bytecode is checked by size and second, so it can miss an edit
            importlib.invalidate_caches()
            try:
                yield
            finally:
                sys.dont_write_bytecode = was_off
                sys.path.remove(str(place.parent))
                ours.update(take_out())
                sys.modules.update(others)

    return imports
