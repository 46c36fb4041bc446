"""From a TOML file or a recipe's name, plus overrides, to a checked `Config`.

Settings travel as flat dictionaries with dotted keys, such as `{"ppo.lr": 1e-5}`.
"""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

import preftune_recipes
from preftune.config import Config
from preftune.data.files import read_text
from preftune.data.prompt_sources import is_local
from preftune.errors import PreftuneError

RECIPES = preftune_recipes.FOLDER
Settings = dict[str, Any]


def flatten(table: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


DEFAULTS = flatten(Config().model_dump())


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def find_config(name: str | Path) -> Path:
    if str(name) in recipe_names():
        return RECIPES / f"{name}.toml"
    if not Path(name).is_file():
        raise PreftuneError(f"{name} is neither a file nor a recipe ({', '.join(recipe_names())})")
    return Path(name).resolve()


def read_settings(path: Path) -> Settings:
    try:
        settings = flatten(tomllib.loads(read_text(path, max_mib=1)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PreftuneError(f"{path} is not valid TOML: {error}") from None
    return resolve_paths(settings, path.parent)


def parse_overrides(assignments: Iterable[str]) -> Settings:
    """`key=value` pairs. A value is TOML, except that text needs no quotes."""
    settings: Settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise PreftuneError(f"--set takes key=value, not {assignment!r}")
        key = key.strip()
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            value = text
        settings[key] = text if isinstance(DEFAULTS.get(key), str) and not isinstance(value, str) else value
    return settings


def resolve_paths(settings: Settings, base: Path) -> Settings:
    """Make paths absolute, so that a run works from any directory."""
    resolved = dict(settings)
    for key, value in settings.items():
        if not isinstance(value, str) or not value:
            continue
        if key.endswith(".function"):
            module, colon, name = value.rpartition(":")
            module = module.removesuffix(".py")
            place = _absolute(module, base)
            top = place.with_name(place.name.partition(".")[0])
            if colon and (top.with_suffix(".py").is_file() or (top.is_dir() and top.name != "pipeline")):
                resolved[key] = f"{place}:{name}"
        elif (
            key in ("labels.known_answers", "app.logins")
            or (key == "prompts.source" and is_local(value))
            or (key.endswith(("model", ".classifier", ".encoder")) and _absolute(value, base).is_dir())
        ):
            resolved[key] = str(_absolute(value, base))
    return resolved


def _absolute(path: str, base: Path) -> Path:
    try:
        return (base / Path(path).expanduser()).resolve()
    except (RuntimeError, ValueError) as error:
        raise PreftuneError(f"{path!r} is not a usable path: {error}") from None


def build_config(settings: Settings) -> Config:
    table: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in DEFAULTS:
            same_name = [known for known in DEFAULTS if known.endswith("." + key)]
            nearest = difflib.get_close_matches(key.lower(), same_name or DEFAULTS, n=1, cutoff=0)[0]
            raise PreftuneError(f"unknown key {key!r}: did you mean {nearest!r}?")
        section, _, name = key.rpartition(".")
        (table.setdefault(section, {}) if section else table)[name] = value
    try:
        return Config.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        given = f", not {settings[key]!r}" if key in settings else ""
        raise PreftuneError(f"{key}: {problem['msg'].removeprefix('Value error, ')}{given}") from None
