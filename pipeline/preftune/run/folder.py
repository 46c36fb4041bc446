"""A run's folder: its config, its outputs, and the record of what each was made from."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import tomli_w
from filelock import FileLock, Timeout

from preftune.config import Config
from preftune.console import say
from preftune.data.files import flush_to_disk, read_json, write_json, write_text
from preftune.errors import PreftuneError
from preftune.labels.store import Store
from preftune.run import recipes

FORMAT = 1
STATE = "state.json"
OUTPUTS = (
    *("config.toml", "prompts.json", "labels.sqlite", "reward", "checkpoint.pt", "metrics.jsonl"),
    *("warm", "policy", "adapter", "eval.json", "report.html", "trackers"),
)


class PromptSplit(NamedTuple):
    train: list[str]
    validation: list[str]  # for checks during training
    held_out: list[str]  # for the final evaluation
    references: dict[str, list[str]]  # known good replies, where the source has them


class Run:
    def __init__(self, folder: str | Path) -> None:
        """Open an existing run."""
        self.folder = Path(folder)
        if not (self.folder / STATE).is_file():
            raise PreftuneError(f"{folder} is not a run: make one with `preftune init CONFIG --dir {folder}`")
        _read_state(self.folder)
        self.config: Config = recipes.build_config(recipes.read_settings(self.folder / "config.toml"))

    @classmethod
    def create(
        cls, config: str | Path, folder: str | Path, overrides: Mapping[str, Any] | None = None
    ) -> Self:
        """Make a run, or change the settings of one that exists.

        Given the same `config` again, a run keeps its earlier overrides and edits, so that leaving
        one out does not retrain it. What has changed in the file since then is taken over.
        """
        folder, source = Path(folder), recipes.find_config(config)
        is_recipe = source.parent == recipes.RECIPES
        name, given = source.stem if is_recipe else str(source), recipes.read_settings(source)
        state, saved = _existing(folder)
        settings = given
        if saved and state["source"] == name:
            before, now = recipes.DEFAULTS | state["given"], recipes.DEFAULTS | given
            edits = {key: value for key, value in now.items() if value != before.get(key)}
            settings = saved if is_recipe else saved | edits
        settings = settings | recipes.resolve_paths(dict(overrides or {}), Path.cwd())
        resolved = recipes.build_config(settings).model_dump()

        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder):
            state = _existing(folder)[0]
            if not saved:  # first, so that a kill leaves a folder that is known to be ours
                write_json(folder / STATE, state)
            write_text(folder / "config.toml", tomli_w.dumps(resolved))
            if source != (folder / "config.toml").resolve():
                write_json(folder / STATE, state | {"source": name, "given": given})
        for key, value in recipes.flatten(resolved).items():
            if key in saved and saved[key] != value:
                say(f"{key}: {saved[key]!r} -> {value!r}")
        return cls(folder)

    @cached_property
    def store(self) -> Store:
        return Store(self.folder / "labels.sqlite")

    @property
    def prompts(self) -> PromptSplit:
        return PromptSplit(**read_json(self.folder / "prompts.json"))

    def locked(self) -> AbstractContextManager[None]:
        """A context that only one process at a time can enter."""
        return _lock(self.folder)

    def record(self, stage: str) -> dict[str, Any]:
        """What a finished stage noted, `inputs` included. Empty if it has not run or its outputs are gone."""
        record = _read_state(self.folder)["stages"].get(stage, {})
        return record if all((self.folder / name).exists() for name in record.get("outputs", ())) else {}

    @contextmanager
    def producing(self, stage: str, inputs: str) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yields a scratch folder and a record to fill. Only when the block succeeds do they replace the
        stage's old outputs and record, so a stage that fails or is killed never counts as done."""
        scratch = self.folder / ".scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        (scratch / "new").mkdir(parents=True)
        record: dict[str, Any] = {"inputs": inputs}
        yield scratch / "new", record
        for file in filter(Path.is_file, scratch.rglob("*")):
            flush_to_disk(file)
        outputs = sorted((scratch / "new").iterdir())
        self._set_record(stage, {})
        for output in outputs:
            target = self.folder / output.name
            if target.is_dir():
                target.rename(scratch / output.name)
            output.replace(target)
        self._set_record(stage, record | {"outputs": [output.name for output in outputs]})
        shutil.rmtree(scratch)

    def _set_record(self, stage: str, record: dict[str, Any]) -> None:
        state = _read_state(self.folder)
        state["stages"][stage] = record
        write_json(self.folder / STATE, state)


def _read_state(folder: Path) -> dict[str, Any]:
    state = read_json(folder / STATE)
    if not isinstance(state, dict) or "preftune_format" not in state:
        raise PreftuneError(f"{folder} is not a run, and its {STATE} is in the way: choose another folder")
    if state["preftune_format"] > FORMAT:
        raise PreftuneError(f"{folder} was made by a newer preftune: upgrade to open it")
    return state


def _existing(folder: Path) -> tuple[dict[str, Any], recipes.Settings]:
    """The folder's state and saved settings, or blank ones if it is free to become a run."""
    if (folder / STATE).exists():
        config = folder / "config.toml"
        return _read_state(folder), recipes.read_settings(config) if config.exists() else {}
    for name in OUTPUTS:
        if name != "labels.sqlite" and (folder / name).exists():
            raise PreftuneError(f"{folder} is not a run, and its {name} is in the way: choose another folder")
    return {"preftune_format": FORMAT, "source": "", "given": {}, "stages": {}}, {}


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """The system releases it when its process dies. One thread may enter it again."""
    lock = FileLock((folder / ".lock").resolve(), timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise PreftuneError(f"another preftune process is already working on {folder}") from None
    try:
        yield
    finally:
        lock.release()
