"""Settings that name files: making them absolute, and finding them again when a project has moved."""

import os
from pathlib import Path
from typing import Any

from preftune.data.prompt_sources import is_local
from preftune.errors import PreftuneError

MODEL_KEYS = ("model", "labeler.classifier", "reward.classifier", "reward.encoder")
FUNCTION_KEYS = ("labeler.function", "reward.function")
FILE_KEYS = ("prompts.source", "labels.known_answers", "app.logins")


def resolved(settings: dict[str, Any], base: Path) -> dict[str, Any]:
    """So that a run works from any directory. A model or module that is not under `base` keeps its name."""
    result = dict(settings)
    for key, (path, tail) in _paths(settings).items():
        try:
            place = (base / path.expanduser()).resolve()
        except (RuntimeError, ValueError) as error:
            raise PreftuneError(f"{str(path)!r} is not a usable path: {error}") from None
        if key in FILE_KEYS or _exists(key, place):
            result[key] = f"{place}{tail}"
    return result


def relocated(settings: dict[str, Any], before: Path, now: Path) -> dict[str, Any]:
    """Files that have come along from `before` to `now` are taken from their new place."""
    result = dict(settings)
    for key, (path, tail) in _paths(settings).items():
        if (place := moved(path, before, now)) != path and _exists(key, place):
            result[key] = f"{place}{tail}"
    return result


def moved(path: Path, before: Path, now: Path) -> Path:
    """Where `path` would be if it had moved together with `before`."""
    if not path.is_absolute() or path.anchor != before.anchor:
        return path
    return Path(os.path.normpath(now / path.relative_to(before, walk_up=True)))


def require_outside(settings: dict[str, Any], folder: Path, outputs: tuple[str, ...]) -> None:
    """A run that read its own outputs would be out of date each time it finished."""
    for key, (path, _) in _paths(settings).items():
        if any(path.is_relative_to(folder.resolve() / name) for name in outputs):
            raise PreftuneError(
                f"{key} names {path}, which this run writes itself: start a new run from it in another folder"
            )


def _paths(settings: dict[str, Any]) -> dict[str, tuple[Path, str]]:
    """Each with what follows it, which is a function's name."""
    paths: dict[str, tuple[Path, str]] = {}
    for key in (*MODEL_KEYS, *FUNCTION_KEYS, *FILE_KEYS):
        if not isinstance(value := settings.get(key), str) or not value:
            continue
        if key in FUNCTION_KEYS:
            module, _, name = value.rpartition(":")
            paths |= {key: (Path(module.removesuffix(".py")), f":{name}")} if module else {}
        elif key != "prompts.source" or is_local(value):
            paths[key] = Path(value), ""
    return paths


def _exists(key: str, place: Path) -> bool:
    if key in FUNCTION_KEYS:
        stem = place.parent.joinpath(*place.name.split("."))
        return Path(f"{stem}.py").is_file() or (stem / "__init__.py").is_file()
    return place.is_dir() if key in MODEL_KEYS else place.exists()
