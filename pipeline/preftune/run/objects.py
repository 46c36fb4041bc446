"""Settings that come as Python objects: a list of prompts, and callables."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from preftune.config import CALLABLE
from preftune.data.tables import checked_rows
from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.labels.callables import callable_digest
from preftune.labels.functions import Function
from preftune.run.folder import GIVEN
from preftune.run.paths import FUNCTION_KEYS
from preftune.run.recipes import DEFAULTS, Settings


class Adopted(NamedTuple):
    settings: Settings  # as TOML can hold them
    functions: dict[str, Function]  # by the names that the settings now have for them
    files: dict[str, str]  # texts to write, by path within the run


def take_objects(settings: Settings) -> Settings:
    """Removes and returns them. A callable also sets the kind, unless that is given beside it."""
    objects = {key: settings.pop(key) for key, value in list(settings.items()) if _is_object(key, value)}
    kinds = (key.replace("function", "kind") for key in objects if key in FUNCTION_KEYS)
    return objects | {kind: "function" for kind in kinds if kind not in settings}


def adopt(settings: Settings, folder: Path, left: Mapping[str, tuple[str, str]]) -> Adopted:
    """`left` is as in `State`: a callable that only counted or cached during the run is the same one."""
    adopted = Adopted(dict(settings), {}, {})
    for key, value in settings.items():
        if key == "prompts.source" and _is_object(key, value):
            text = _as_jsonl(value, settings.get("prompts.column", DEFAULTS["prompts.column"]))
            adopted.files[name := f"{GIVEN}/{digest(text)}.jsonl"] = text
            adopted.settings[key] = str(folder.resolve() / name)
        elif _is_object(key, value):
            title = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
            now, (before, after) = callable_digest(value), left.get(key, ("", ""))
            name = (
                before if now == after else f"{CALLABLE}{now}:{title if title.isidentifier() else 'function'}"
            )
            adopted.settings[key], adopted.functions[name] = name, value
    return adopted


def _is_object(key: str, value: Any) -> bool:
    if key == "prompts.source":
        return isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return key in FUNCTION_KEYS and callable(value)


def _as_jsonl(prompts: Iterable[Any], column: str) -> str:
    rows = [dict(item) if isinstance(item, Mapping) else {column: item} for item in prompts]
    texts = [row.prompt(column) for row in checked_rows("prompts.source", enumerate(rows, 1))]
    if not any(map(str.strip, texts)):
        raise PreftuneError("prompts.source has no prompts")
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
