"""Digests of what settings name: prompt files, local models and functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from preftune.config import CALLABLE
from preftune.data.files import read_json, suffix, write_json
from preftune.data.prompt_sources import source_files
from preftune.digest import digest, file_digest
from preftune.errors import PreftuneError
from preftune.labels.function_files import function_digest
from preftune.run.paths import FUNCTION_KEYS, MODEL_KEYS
from preftune.run.state import Files

CONTENT_KEYS = ("prompts.source", *MODEL_KEYS, *FUNCTION_KEYS)
MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt", ".tiktoken")
CACHED_BYTES, CACHED_FILES = 1 << 20, 512


class Hasher:
    """Reads a large file again only if the system says that it was touched. That saves time and decides
    nothing: a file that was only touched gets the same digest."""

    def __init__(self, notes: Path) -> None:
        self.notes, self.known = notes, dict[str, str]()
        self._setting: Callable[[str, str], str | None] = self._read_setting
        with suppress(PreftuneError):
            self.known = read_json(notes)

    def file(self, path: Path) -> str:
        if (stat := path.stat()).st_size < CACHED_BYTES:
            return file_digest(path)
        key = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        if key not in self.known:
            self.known = dict([*self.known.items(), (key, file_digest(path))][-CACHED_FILES:])
            with suppress(OSError):  # a run that cannot be written to can still be read
                write_json(self.notes, self.known)
        return self.known[key]

    def matches(self, path: Path, expected: str) -> bool:
        return path.is_file() and self.file(path) == expected

    def tree(self, folder: Path) -> Files:
        files = sorted(filter(Path.is_file, folder.rglob("*")))
        return {path.relative_to(folder).as_posix(): self.file(path) for path in files}

    def model_files(self, folder: Path) -> Files:
        """Those that loading reads: a model's card or training log can change freely."""
        files = (
            path for path in sorted(folder.iterdir()) if path.suffix in MODEL_SUFFIXES and path.is_file()
        )
        return {path.name: self.file(path) for path in files if path.name != "training.json"}

    def setting(self, key: str, value: str) -> str | None:
        """What one of `CONTENT_KEYS` stands for. None if its files are not there."""
        return self._setting(key, value)

    @contextmanager
    def holding_still(self) -> Iterator[None]:
        """A judge that is edited while the run works must not be credited with the loaded one's picks."""
        self._setting = cache(self._read_setting)
        try:
            yield
        finally:
            self._setting = self._read_setting

    def _read_setting(self, key: str, value: str) -> str | None:
        if key in FUNCTION_KEYS:
            return value.partition(":")[0] if value.startswith(CALLABLE) else function_digest(value)
        if key in MODEL_KEYS:
            return self._model(value)
        if files := source_files(value):
            return digest(sorted((suffix(path), self.file(path)) for path in files))
        return None if Path(value).is_absolute() else value

    def _model(self, name: str, follow_adapter: bool = True) -> str | None:
        """A model on the Hub is known by its name."""
        folder = Path(name)
        if not folder.is_absolute():
            return name
        if not folder.is_dir():
            return None
        base = None
        if follow_adapter and (adapter := folder / "adapter_config.json").is_file():
            base = self._model(read_json(adapter).get("base_model_name_or_path") or "", False)
        return digest(self.model_files(folder), base)
