"""A run's folder. Its files and their records change together, in one step that a kill cannot split."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import ValidationError

from preftune.config import Config
from preftune.console import warn
from preftune.data.files import RUN_MARK, flush_to_disk, read_json, write_json
from preftune.errors import PreftuneError, first_line
from preftune.labels.brake import Brake
from preftune.labels.store import Store
from preftune.results import Phase, Result, Split
from preftune.run.identity import Hasher
from preftune.run.state import Files, State

STATE, CONFIG, PHASE, CHECKPOINT = "state.json", "config.toml", "phase.json", "checkpoint.pt"
GIVEN, SET_ASIDE, SCRATCH = "given-prompts", "set-aside", ".preftune-scratch"
OUTPUTS = (
    *(STATE, CONFIG, PHASE, CHECKPOINT, "prompts.json", "metrics.jsonl", "eval.json", "report.html"),
    *("warm", "reward", "policy", "adapter", "versions", "trackers"),
)
LOCK_PATIENCE = 0.5  # seconds, since `is_locked` takes the lock for an instant
EDITABLE = ("README.md", "generation_config.json")  # a user may change these in a model that we wrote


class RunFolder:
    config: Config

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.hasher = Hasher(self.folder / ".digests.json")
        self._store: Store | None = None
        self.pause = threading.Event()

    @property
    def brake(self) -> Brake:
        return Brake(self.store, self.pause)

    @property
    def store(self) -> Store:
        if not self._store or self._store.needs_reopening():
            if self._store:
                self._store.close()
            self._store = Store(self.folder / RUN_MARK)
        return self._store

    @property
    def state(self) -> State:
        return self.read(STATE, State)

    @property
    def prompts(self) -> Split:
        return self.read("prompts.json", Split)

    @property
    def stored_phase(self) -> Phase | None:
        with suppress(PreftuneError):  # the records say enough without it
            return self.read(PHASE, Phase)
        return None

    def store_phase(self, phase: Phase) -> None:
        if phase != self.stored_phase:
            write_json(self.folder / PHASE, phase.model_dump())

    def store_failure(self, error: Exception) -> None:
        with suppress(OSError, PreftuneError):  # the disk may be what failed
            if not self.store.halt_reason():
                self.store_phase(Phase(name="failed", reason=first_line(error)))

    def read[R: Result](self, name: str, kind: type[R]) -> R:
        try:
            return kind.model_validate(read_json(self.folder / name))
        except ValidationError as error:
            raise PreftuneError(f"{self.folder / name} is damaged: {error.errors()[0]['msg']}") from None

    def damaged(self, files: Files) -> list[str]:
        """Those that are gone, or are not as they were written."""
        return [
            name
            for name, expected in files.items()
            if not name.endswith(EDITABLE) and not self.hasher.matches(self.folder / name, expected)
        ]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One process at a time. The system releases it when its process dies, and a thread may re-enter."""
        try:
            (lock := self._lock).acquire(LOCK_PATIENCE)
        except Timeout:
            raise PreftuneError(f"another preftune process is already working on {self.folder}") from None
        try:
            self._finish_commit()
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        """By another process or thread."""
        try:
            with self._lock.acquire(0):
                return False
        except Timeout:
            return True

    @property
    def _lock(self) -> BaseFileLock:
        return FileLock((self.folder / ".lock").resolve(), is_singleton=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder, laid out like the run's. Nothing in it counts until `commit`."""
        self._finish_commit()
        scratch = self.folder / SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        (scratch / "new").mkdir(parents=True)
        try:
            yield scratch / "new"
        finally:
            if not (scratch / STATE).exists():
                shutil.rmtree(scratch, ignore_errors=True)

    def commit(self, state: State, ours: Files | None = None) -> None:
        """Moves in what `scratch` holds, and removes the files that `state` no longer records.

        `ours` are the files that the run wrote before, if not those in its current state.
        """
        scratch, after = self.folder / SCRATCH, state.records.files()
        before = self.state.records.files() if ours is None else ours
        new = [path for path in (scratch / "new").rglob("*") if path.is_file()]
        for path in new:
            flush_to_disk(path)
        dropped = before.keys() - after.keys()
        replaced = {path.relative_to(scratch / "new").as_posix() for path in new} & after.keys()
        self._set_aside(
            [
                name
                for name in sorted(dropped | replaced)
                if (path := self.folder / name).is_file()
                and self.hasher.file(path) not in (before.get(name), after.get(name))
            ]
        )
        scratch.mkdir(exist_ok=True)
        write_json(scratch / "dropped.json", sorted(dropped))
        write_json(scratch / STATE, state.model_dump(mode="json"))  # from here on, it is as good as done
        self._finish_commit()

    def recover(self) -> None:
        """From a kill in the middle of a commit."""
        if (self.folder / SCRATCH / STATE).exists():
            with suppress(PreftuneError), self.locked():  # or its process is alive, and will finish it
                pass

    def _finish_commit(self) -> None:
        scratch = self.folder / SCRATCH
        if not (scratch / STATE).exists():
            return
        for path in [path for path in (scratch / "new").rglob("*") if path.is_file()]:
            _move(path, self.folder / path.relative_to(scratch / "new"))
        for name in read_json(scratch / "dropped.json"):
            (self.folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # it holds more
                (self.folder / name).parent.rmdir()
        (scratch / STATE).replace(self.folder / STATE)
        shutil.rmtree(scratch)

    def _set_aside(self, names: list[str]) -> None:
        """Files that are not as the run wrote them may be someone's work."""
        if names:
            place = next(path for n in count(1) if not (path := self.folder / SET_ASIDE / str(n)).exists())
            for name in names:
                _move(self.folder / name, place / name)
            warn(f"moved {', '.join(names)} to {place}: not as this run had written")


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
