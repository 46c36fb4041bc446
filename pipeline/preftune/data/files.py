"""Reading users' files, and writing ours so that a kill leaves the old or the new, never a part."""

import gzip
import json
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from preftune.errors import PreftuneError

MAX_FILE_MIB = 512
RUN_MARK = "labels.sqlite"  # a folder that holds this is a run


def suffix(path: Path) -> str:
    """In lower case, and looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def too_large(path: Path | str, max_mib: int = MAX_FILE_MIB) -> PreftuneError:
    return PreftuneError(f"{path} is larger than the limit of {max_mib} MiB")


def read_text(path: Path, max_mib: int = MAX_FILE_MIB) -> str:
    """Line ends stay as they are, since a quoted CSV cell may hold them."""
    limit = max_mib << 20
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if path.stat().st_size > limit or len(data := file.read(limit + 1)) > limit:
                raise too_large(path, max_mib)
        if b"\0" in data[:16]:  # UTF-16 can pass for UTF-8
            raise UnicodeError
        return data.decode("utf-8-sig")
    except UnicodeError:
        raise PreftuneError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise PreftuneError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")  # writers may overlap
    try:
        yield partial
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise PreftuneError(f"{path} is damaged: {error}") from None
