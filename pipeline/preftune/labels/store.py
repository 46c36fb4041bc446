"""The SQLite file that holds a run's questions and answers. Every write is on disk when it returns."""

import hashlib
import json
import os
import secrets
import shutil
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from typing import Any, Literal, NamedTuple

from preftune.errors import PreftuneError

SCHEMA_VERSION = 2
FROM_VERSION_1 = (
    "ALTER TABLE questions ADD COLUMN text_key TEXT",
    "ALTER TABLE answers ADD COLUMN instruction TEXT COLLATE NOCASE",
    "DROP INDEX picks",
)
LOG_BYTES = 1 << 16  # the least room that SQLite's log needs
PEOPLE = "people"  # the pool of people's picks for training
KNOWN = "known"  # the pool of their answers to questions with known answers
IMPORTED = "imported"  # the pool of imported picks, and the origin of their questions
Purpose = Literal["train", "compare", "known"]
_SELECTED = """FROM usable JOIN questions ON questions.id = question
    WHERE pool = :pool AND coalesce(instruction = :instruction, true) AND coalesce(origin = :origin, true)"""


class Question(NamedTuple):
    position: int
    prompt: str
    candidates: Sequence[str]
    marked: Sequence[int] = ()
    wanted: int = 1
    text_key: str | None = None


class Selection(NamedTuple):
    """Some of a pool's usable picks, oldest first. None lets any through."""

    pool: str
    limit: int = -1
    instruction: str | None = None
    origin: str | None = None


class Pick(NamedTuple):
    prompt: str
    candidates: Sequence[str]
    best: int
    marked: Sequence[int] = ()

    @property
    def key(self) -> str:
        """Of what it says, in whatever order its candidates stand."""
        texts = [self.prompt, self.candidates[self.best], *sorted(self.candidates)]
        return hashlib.blake2b("\0".join(texts).encode(), digest_size=5).hexdigest()

    @property
    def marked_share(self) -> float:
        """Of the win. A winning text that is there both marked and unmarked gives each a part."""
        winners = [index for index, text in enumerate(self.candidates) if text == self.candidates[self.best]]
        return sum(index in self.marked for index in winners) / len(winners)


class Store:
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

    def add_questions(self, origin: str, purpose: Purpose, questions: Iterable[Question]) -> None:
        """A position that is already taken keeps its question, so repeating a call adds nothing."""
        self.write_many(
            "INSERT INTO questions (origin, purpose, position, prompt, candidates, marked, wanted, text_key)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (
                (origin, purpose, position, prompt, json.dumps(candidates), json.dumps(marked), *rest)
                for position, prompt, candidates, marked, *rest in questions
            ),
        )

    def count_questions(self, origin: str) -> int:
        return self.value("SELECT count(*) FROM questions WHERE origin = ?", [origin])

    def count_unseen(self, origin: str, limit: int = -1) -> int:
        """Questions that nobody has been shown, counted up to `limit`."""
        return self.value(
            "SELECT count(*) FROM (SELECT 1 FROM questions WHERE origin = ? AND verdicts < wanted"
            " AND NOT EXISTS (SELECT 1 FROM answers"
            " WHERE question = questions.id AND undone_at IS NULL AND ticket NOT NULL) LIMIT ?)",
            [origin, limit],
        )

    def next_position(self, origin: str, first: int = 0) -> int:
        sql = "SELECT coalesce(max(position) + 1, ?) FROM questions WHERE origin = ?"
        return self.value(sql, [first, origin])

    def asked_prompts(self) -> dict[str, str | None]:
        """Every prompt that labelers have answered for training or may be reading, with its key."""
        sql = (
            "SELECT prompt, max(text_key) FROM questions WHERE purpose != 'compare' AND origin != ?"
            " AND id IN (SELECT question FROM answers) GROUP BY prompt"
        )
        return dict(self.rows(sql, [IMPORTED]))

    def unanswered(self, origin: str, pool: str) -> dict[int, Question]:
        rows = self.rows(
            "SELECT id, position, prompt, candidates FROM questions WHERE origin = ?"
            " AND id NOT IN (SELECT question FROM answers WHERE pool = ?) AND id NOT IN flagged"
            " ORDER BY position",
            [origin, pool],
        )
        return {id: Question(position, prompt, json.loads(texts)) for id, position, prompt, texts in rows}

    def add_model_picks(self, pool: str, labeler: str, kind: str, best: Mapping[int, int]) -> None:
        """`best` maps question ids to candidates."""
        self.write_many(
            "INSERT INTO answers (question, pool, labeler, labeler_kind, outcome, best, answered_at)"
            " VALUES (?, ?, ?, ?, 'pick', ?, ?) ON CONFLICT DO NOTHING",
            ((question, pool, labeler, kind, index, time.time()) for question, index in best.items()),
        )

    def count_picks(self, chosen: Selection | str) -> int:
        """A pool's name stands for all of its picks."""
        chosen = Selection(chosen) if isinstance(chosen, str) else chosen
        sql = (
            "SELECT count(*) FROM usable WHERE pool = ? AND coalesce(instruction = ?, true)"  # by index alone
        )
        count = (
            len(self.picks(chosen)) if chosen.origin else self.value(sql, [chosen.pool, chosen.instruction])
        )
        return count if chosen.limit < 0 else min(count, chosen.limit)

    def picks(self, chosen: Selection | str) -> list[Pick]:
        chosen = Selection(chosen) if isinstance(chosen, str) else chosen
        sql = f"SELECT prompt, candidates, best, marked {_SELECTED} ORDER BY usable.id LIMIT :limit"
        return list(starmap(_pick, self.rows(sql, chosen._asdict())))

    def all_picks(self) -> list[Pick]:
        """Every pick for training that was not undone, whether or not it is in use."""
        sql = (
            "SELECT prompt, candidates, best, marked FROM answers JOIN questions ON questions.id = question"
            " WHERE outcome = 'pick' AND undone_at IS NULL AND purpose = 'train' ORDER BY answers.id"
        )
        return list(starmap(_pick, self.rows(sql)))

    def sources(self, chosen: Selection) -> dict[str, int]:
        """How many picks each labeler gave or, for imported picks, each file."""
        sql = f"SELECT iif(pool = '{IMPORTED}', note, labeler), count(*) {_SELECTED} GROUP BY 1"
        return dict(self.rows(sql, chosen._asdict()))

    def assume_instruction(self, instruction: str) -> None:
        """For the answers of a version 1 store, which did not record it."""
        sql = "UPDATE answers SET instruction = ? WHERE instruction IS NULL AND labeler_kind = 'human'"
        self.rows(sql, [instruction])

    def excluded(self) -> list[str]:
        return [name for (name,) in self.rows("SELECT labeler FROM excluded ORDER BY 1")]

    def set_excluded(self, labeler: str, excluded: bool) -> None:
        """Leave a person's picks out of training, or take them back in. Nothing is deleted."""
        add, remove = "INSERT OR IGNORE INTO excluded VALUES (?)", "DELETE FROM excluded WHERE labeler = ?"
        self.rows(add if excluded else remove, [labeler])

    def halt(self, labeler: str, note: str) -> None:
        reason = f"{labeler} ({' '.join(note.split())})" if note.strip() else labeler
        self.rows("INSERT OR REPLACE INTO settings VALUES ('halt', ?)", [reason])

    def unhalt(self) -> None:
        self.rows("DELETE FROM settings WHERE key = 'halt'")

    def halt_reason(self) -> str | None:
        return self.value("SELECT value FROM settings WHERE key = 'halt'")

    def require_not_halted(self) -> None:
        if reason := self.halt_reason():
            raise PreftuneError(
                f"the run was halted by {reason}. To go on: preftune unhalt {self.path.parent}"
            )

    def note_export(self, digest: str) -> None:
        self.rows("INSERT OR IGNORE INTO settings VALUES (?, '')", [f"export {digest}"])

    def has_exported(self, digest: str) -> bool:
        return bool(self.value("SELECT 1 FROM settings WHERE key = ?", [f"export {digest}"]))

    def run_id(self) -> str:
        """Random, and fixed at first use."""
        self.rows("INSERT OR IGNORE INTO settings VALUES ('id', ?)", [secrets.token_hex(32)])
        return self.value("SELECT value FROM settings WHERE key = 'id'")


def _is_writable(folder: Path) -> bool:
    usage = shutil.disk_usage(folder)  # all zeros, on some mounts
    return os.access(folder, os.W_OK) and usage.free >= min(LOG_BYTES, usage.total)


def _pick(prompt: str, candidates: str, best: int, marked: str) -> Pick:
    return Pick(prompt, json.loads(candidates), best, json.loads(marked))


def _schema() -> Iterator[str]:
    """Statement by statement, since `executescript` would end the transaction."""
    statement = ""
    for line in Path(__file__).with_name("schema.sql").read_text(encoding="utf-8").splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            yield statement
            statement = ""
