"""From a TOML file or a recipe's name, plus overrides, to a checked `Config`.

Settings travel as flat dictionaries with dotted keys, such as `{"ppo.lr": 1e-5}`.
"""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import tomli_w
from pydantic import ValidationError

import preftune_recipes
from preftune.config import Config, flatten
from preftune.data.files import read_text
from preftune.errors import PreftuneError
from preftune.run.paths import FUNCTION_KEYS, resolved

RECIPES = preftune_recipes.FOLDER
CRITERIA = ("pipeline.labels.criteria:", "preftune.labels.criteria:")  # in format 1, and now
Settings = dict[str, Any]


DEFAULTS = flatten(Config().model_dump())


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def read_config(name: str | Path) -> tuple[str, Settings]:
    """A recipe's name or a file's full path, and its settings."""
    if str(name) in recipe_names():
        return str(name), read_settings(RECIPES / f"{name}.toml")
    if not Path(name).is_file():
        raise PreftuneError(f"{name} is neither a file nor a recipe ({', '.join(recipe_names())})")
    return str(Path(name).resolve()), read_settings(Path(name).resolve())


def read_toml(path: Path) -> Settings:
    try:
        return flatten(tomllib.loads(read_text(path, max_mib=1)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PreftuneError(f"{path} is not valid TOML: {error}") from None


def read_settings(path: Path) -> Settings:
    return _checked(read_toml(path), path.parent)


def from_python(table: Mapping[str, Any]) -> Settings:
    """Nested or with dotted keys. Paths are relative to the current folder."""
    settings = {
        key: str(value) if isinstance(value, PurePath) else value for key, value in flatten(table).items()
    }
    return _checked(settings, Path.cwd())


def write_config(config: Config, path: Path) -> None:
    path.write_text(tomli_w.dumps(config.model_dump()), encoding="utf-8")


def renamed(settings: Settings) -> Settings:
    """With the shipped criteria under their present name."""
    old = {key: str(settings.get(key)) for key in FUNCTION_KEYS}
    return settings | {k: v.replace(*CRITERIA, 1) for k, v in old.items() if v.startswith(CRITERIA[0])}


def _checked(settings: Settings, base: Path) -> Settings:
    settings = resolved(settings, base)
    for key, value in renamed(settings).items():
        if value is not settings[key]:
            raise PreftuneError(f"{key}: {settings[key]!r} is now called {value!r}")
    return settings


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
