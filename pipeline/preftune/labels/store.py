"""A run's questions and answers, and what it remembers beside them."""

import json
import secrets
import time
from collections.abc import Iterable, Mapping
from itertools import starmap
from typing import Any, Literal

from preftune.errors import PreftuneError
from preftune.labels.database import SCHEMA_VERSION, Database
from preftune.labels.records import (
    EXAMPLES,
    IMPORTED,
    KNOWN,
    PEOPLE,
    Example,
    Pick,
    Question,
    Rejection,
    Selection,
)

__all__ = [
    "EXAMPLES",
    "IMPORTED",
    "KNOWN",
    "PEOPLE",
    "SCHEMA_VERSION",
    "Example",
    "Pick",
    "Question",
    "Rejection",
    "Selection",
    "Store",
]

Purpose = Literal["train", "compare", "known"]
_View = Literal["usable", "usable_rejections"]
_IN_POOL = "pool = :pool AND coalesce(instruction = :instruction, true)"
_SELECTED = f"JOIN questions ON questions.id = question WHERE {_IN_POOL} AND coalesce(origin = :origin, true)"
_PICK = "prompt, candidates, best, marked, written, cut"


class Store(Database):
    def add_questions(self, origin: str, purpose: Purpose, questions: Iterable[Question]) -> None:
        """A position that is already taken keeps its question, so repeating a call adds nothing."""
        self.write_many(
            "INSERT INTO questions (origin, purpose, position, prompt, wanted, text_key,"
            " candidates, marked, cut) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (
                (origin, purpose, position, prompt, wanted, key, *map(json.dumps, (candidates, marked, cut)))
                for position, prompt, candidates, marked, wanted, key, cut in questions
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

    def position_after(self, pool: str) -> int:
        """Past every question that was handed out for it, of whatever origin."""
        asked = "SELECT question FROM answers WHERE pool = ?"
        return self.value(
            f"SELECT coalesce(max(position) + 1, 0) FROM questions WHERE id IN ({asked})", [pool]
        )

    def asked_prompts(self) -> dict[str, str | None]:
        """Every prompt that labelers have answered for training or may be reading, with its key."""
        sql = (
            "SELECT prompt, max(text_key) FROM questions WHERE purpose != 'compare' AND origin != ?"
            " AND id IN (SELECT question FROM answers) GROUP BY prompt"
        )
        return dict(self.rows(sql, [IMPORTED]))

    def unanswered(self, origin: str, pool: str) -> dict[int, Question]:
        return self._questions("id NOT IN (SELECT question FROM answers WHERE pool = ?3)", origin, -1, pool)

    def open_questions(self, origin: str, limit: int = -1) -> dict[int, Question]:
        """Those that still want a person's answer."""
        return self._questions("verdicts < wanted", origin, limit)

    def _questions(self, condition: str, origin: str, limit: int, *more: str) -> dict[int, Question]:
        rows = self.rows(
            "SELECT id, position, prompt, candidates, cut FROM questions WHERE origin = ?1"
            f" AND {condition} AND id NOT IN flagged ORDER BY position LIMIT ?2",
            [origin, limit, *more],
        )
        return {
            id: Question(position, prompt, json.loads(texts), cut=json.loads(cut))
            for id, position, prompt, texts, cut in rows
        }

    def add_model_picks(self, pool: str, labeler: str, kind: str, best: Mapping[int, int]) -> None:
        """`best` maps question ids to candidates."""
        self.write_many(
            "INSERT INTO answers (question, pool, labeler, labeler_kind, outcome, best, answered_at)"
            " VALUES (?, ?, ?, ?, 'pick', ?, ?) ON CONFLICT DO NOTHING",
            ((question, pool, labeler, kind, index, time.time()) for question, index in best.items()),
        )

    def count_picks(self, chosen: Selection | str) -> int:
        """A pool's name stands for all of its picks."""
        return self._count(_selection(chosen), "usable")

    def count_answers(self, chosen: Selection | str) -> int:
        """Picks and "all bad"."""
        return self._count(_selection(chosen), "usable", "usable_rejections")

    def picks(self, chosen: Selection | str) -> list[Pick]:
        return list(starmap(_pick, self._selected(_PICK, "usable", chosen)))

    def rejections(self, chosen: Selection | str) -> list[Rejection]:
        return list(starmap(_rejection, self._selected("prompt, candidates", "usable_rejections", chosen)))

    def answers(self, chosen: Selection) -> list[Pick | Rejection]:
        return [*self.picks(chosen), *self.rejections(chosen)]

    def has_answers(self) -> bool:
        return bool(self.value("SELECT 1 FROM answers WHERE outcome NOT NULL LIMIT 1"))

    def examples(self) -> list[Example]:
        return list(starmap(Example, self._selected("prompt, written", "usable", EXAMPLES)))

    def all_picks(self) -> list[Pick]:
        """Every pick for training that was not undone, whether or not it is in use."""
        return list(starmap(_pick, self._held(_PICK, "pick")))

    def all_rejections(self) -> list[Rejection]:
        return list(starmap(_rejection, self._held("prompt, candidates", "all_bad")))

    def _count(self, chosen: Selection, *views: _View) -> int:
        condition = _SELECTED if chosen.origin else f"WHERE {_IN_POOL}"  # the latter by index alone
        count = sum(
            self.value(f"SELECT count(*) FROM {view} {condition}", chosen._asdict()) for view in views
        )
        return count if chosen.limit < 0 else min(count, chosen.limit)

    def _selected(self, columns: str, view: _View, chosen: Selection | str) -> list[Any]:
        sql = f"SELECT {columns} FROM {view} {_SELECTED} ORDER BY {view}.id LIMIT :limit"
        return self.rows(sql, _selection(chosen)._asdict())

    def _held(self, columns: str, outcome: str) -> list[Any]:
        return self.rows(
            f"SELECT {columns} FROM answers JOIN questions ON questions.id = question WHERE outcome = ?"
            " AND undone_at IS NULL AND purpose = 'train' AND pool != ? ORDER BY answers.id",
            [outcome, EXAMPLES],
        )

    def sources(self, chosen: Selection) -> dict[str, int]:
        """How many picks each labeler gave or, for imported picks, each file."""
        sql = f"SELECT iif(pool = '{IMPORTED}', note, labeler), count(*) FROM usable {_SELECTED} GROUP BY 1"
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
        """Every reason is kept, once."""
        reason = f"{labeler} ({' '.join(note.split())})" if note.strip() else labeler
        with self.transaction():
            reasons = dict.fromkeys([*(self.recall("halt") or "").splitlines(), reason])
            self.remember("halt", "\n".join(reasons))

    def unhalt(self) -> None:
        self.rows("DELETE FROM settings WHERE key = 'halt'")

    def halt_reason(self) -> str | None:
        return (reasons := self.recall("halt")) and reasons.replace("\n", " and ")

    def lift_flags(self, question: int) -> None:
        sql = "UPDATE answers SET undone_at = ? WHERE question = ? AND outcome = 'flag' AND undone_at IS NULL"
        self.rows(sql, [time.time(), question])

    def require_not_halted(self) -> None:
        if reason := self.halt_reason():
            raise PreftuneError(
                f"the run was halted by {reason}. To go on: preftune unhalt {self.path.parent}"
            )

    def note_export(self, digest: str) -> None:
        self.remember(f"export {digest}", "")

    def has_exported(self, digest: str) -> bool:
        return self.recall(f"export {digest}") is not None

    def remember(self, key: str, value: str) -> None:
        self.rows("INSERT OR REPLACE INTO settings VALUES (?, ?)", [key, value])

    def recall(self, key: str) -> str | None:
        return self.value("SELECT value FROM settings WHERE key = ?", [key])

    def run_id(self) -> str:
        """Random, and fixed at first use."""
        self.rows("INSERT OR IGNORE INTO settings VALUES ('id', ?)", [secrets.token_hex(32)])
        return self.value("SELECT value FROM settings WHERE key = 'id'")


def _selection(chosen: Selection | str) -> Selection:
    return Selection(chosen) if isinstance(chosen, str) else chosen


def _pick(prompt: str, candidates: str, best: int, marked: str, written: str | None, cut: str) -> Pick:
    own = [] if written is None else [written]
    return Pick(prompt, json.loads(candidates) + own, best, json.loads(marked), bool(own), json.loads(cut))


def _rejection(prompt: str, candidates: str) -> Rejection:
    return Rejection(prompt, json.loads(candidates))
