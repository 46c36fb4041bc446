"""Opens and upgrades labels.sqlite. Every write is on disk when it returns."""

import os
import shutil
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from preftune.errors import PreftuneError

SCHEMA_VERSION = 2
FROM_VERSION_1 = (
    "ALTER TABLE questions ADD COLUMN text_key TEXT",
    "ALTER TABLE answers ADD COLUMN instruction TEXT COLLATE NOCASE",
    "ALTER TABLE questions ADD COLUMN cut TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE answers ADD COLUMN written TEXT",
    "ALTER TABLE answers ADD COLUMN draft TEXT",
    "DROP INDEX picks",
)
LOG_BYTES = 1 << 16  # the least room that SQLite's log needs


class Database:
    """Safe to share between threads, and to open from several processes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        # SQLite needs to make its log even to read, unless it is told that the file cannot change.
        self._is_frozen = not _is_writable(path.parent) and not Path(f"{path}-wal").exists()
        address = path.resolve().as_uri() + "?immutable=1" * self._is_frozen
        try:
            self._db = sqlite3.connect(
                address, timeout=60, isolation_level=None, check_same_thread=False, uri=True
            )
            self.close = weakref.finalize(self, self._db.close)  # folds the write-ahead log into the file
            self._db.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")
            self._upgrade()
        except sqlite3.DatabaseError as error:
            raise PreftuneError(f"cannot open {path}: {error}") from None
        self._file = path.stat()

    def needs_reopening(self) -> bool:
        """Whether its file has been deleted, emptied or replaced, or has become writable."""
        if self._is_frozen:
            return _is_writable(self.path.parent)
        now = self.path.stat() if self.path.exists() else None
        return not (now and now.st_size and os.path.samestat(now, self._file))

    def _upgrade(self) -> None:
        if (version := self.value("PRAGMA user_version")) > SCHEMA_VERSION:
            raise PreftuneError(f"{self.path} was written by a newer preftune: upgrade to open it")
        if version == SCHEMA_VERSION:
            return
        self.rows("PRAGMA journal_mode = WAL")
        with self.transaction():
            # Read again, since another process may have been first.
            for statement in FROM_VERSION_1 if self.value("PRAGMA user_version") == 1 else ():
                self.rows(statement)
            for statement in _schema():
                self.rows(statement)
            self.rows(f"PRAGMA user_version = {SCHEMA_VERSION}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Inside another, it is part of that one."""
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield

    def write_many(self, sql: str, parameters: Iterable[Sequence[Any]]) -> None:
        with self.transaction():
            self._db.executemany(sql, parameters)

    def rows(self, sql: str, parameters: Sequence[Any] | Mapping[str, Any] = ()) -> list[Any]:
        with self._lock:
            return self._db.execute(sql, parameters).fetchall()

    def value(self, sql: str, parameters: Sequence[Any] | Mapping[str, Any] = ()) -> Any:
        """The first cell of the result, or None."""
        rows = self.rows(sql, parameters)
        return rows[0][0] if rows else None


def _is_writable(folder: Path) -> bool:
    usage = shutil.disk_usage(folder)  # all zeros, on some mounts
    return os.access(folder, os.W_OK) and usage.free >= min(LOG_BYTES, usage.total)


def _schema() -> Iterator[str]:
    """Statement by statement, since `executescript` would end the transaction."""
    statement = ""
    for line in Path(__file__).with_name("schema.sql").read_text(encoding="utf-8").splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            yield statement
            statement = ""
