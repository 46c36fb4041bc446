"""The SQLite file that holds a run's questions and answers. Every write is on disk when it returns."""

import json
import secrets
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from preftune.errors import PreftuneError

SCHEMA_VERSION = 1
PEOPLE = "people"  # the pool of people's picks for training
KNOWN = "known"  # the pool of their answers to questions with known answers
IMPORTED = "imported"  # the pool of imported picks, and the origin of their questions
Purpose = Literal["train", "compare", "known"]


class Question(NamedTuple):
    position: int
    prompt: str
    candidates: Sequence[str]
    marked: Sequence[int] = ()
    wanted: int = 1


class Pick(NamedTuple):
    prompt: str
    candidates: Sequence[str]
    best: int
    marked: Sequence[int] = ()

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
        try:
            self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            self.close = weakref.finalize(self, self._db.close)  # folds the write-ahead log into the file
            version = self.value("PRAGMA user_version")
            if version > SCHEMA_VERSION:
                raise PreftuneError(f"{path} was written by a newer preftune: upgrade to open it")
            self._db.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")
            if version == 0:
                schema = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
                self._db.executescript(
                    "PRAGMA journal_mode = WAL; BEGIN IMMEDIATE;"
                    f"{schema} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT"
                )
        except sqlite3.DatabaseError as error:
            raise PreftuneError(f"cannot open {path}: {error}") from None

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
            "INSERT INTO questions (origin, purpose, position, prompt, candidates, marked, wanted)"
            " VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (
                (origin, purpose, position, prompt, json.dumps(candidates), json.dumps(marked), wanted)
                for position, prompt, candidates, marked, wanted in questions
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

    def next_position(self, origin: str) -> int:
        return self.value("SELECT coalesce(max(position) + 1, 0) FROM questions WHERE origin = ?", [origin])

    def asked_prompts(self) -> set[str]:
        """Every prompt that anyone has labeled for training, or may be labeling now."""
        rows = self.rows(
            "SELECT DISTINCT prompt FROM questions"
            " WHERE purpose != 'compare' AND id IN (SELECT question FROM answers)"
        )
        return {prompt for (prompt,) in rows}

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

    def count_picks(self, pool: str) -> int:
        return self.value("SELECT count(*) FROM usable WHERE pool = ?", [pool])

    def pick_ids(self, pool: str, limit: int = -1) -> list[int]:
        rows = self.rows("SELECT id FROM usable WHERE pool = ? ORDER BY id LIMIT ?", [pool, limit])
        return [id for (id,) in rows]

    def picks(self, pool: str, limit: int = -1) -> list[Pick]:
        rows = self.rows(
            "SELECT prompt, candidates, best, marked FROM usable JOIN questions ON questions.id = question"
            " WHERE pool = ? ORDER BY usable.id LIMIT ?",
            [pool, limit],
        )
        return [
            Pick(prompt, json.loads(texts), best, json.loads(marked)) for prompt, texts, best, marked in rows
        ]

    def sources(self, pool: str) -> dict[str, int]:
        """How many usable picks each labeler gave or, for imported picks, each file."""
        sql = "SELECT iif(pool = ?2, note, labeler), count(*) FROM usable WHERE pool = ?1 GROUP BY 1"
        return dict(self.rows(sql, [pool, IMPORTED]))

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

    def run_id(self) -> str:
        """Random, and fixed at first use."""
        self.rows("INSERT OR IGNORE INTO settings VALUES ('id', ?)", [secrets.token_hex(32)])
        return self.value("SELECT value FROM settings WHERE key = 'id'")
