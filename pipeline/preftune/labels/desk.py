"""Hands questions to people and takes their answers.

Each showing of a question has a ticket. An answer names its ticket, so it can only land on the text
that was on screen, and sending it twice stores it once.
"""

import json
import random
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Literal, NamedTuple

from preftune.data.conversations import as_text
from preftune.labels.records import tidy_reply
from preftune.labels.store import KNOWN, PEOPLE, Selection, Store

Outcome = Literal["pick", "skip", "all_bad", "flag"]
PACE_PICKS = 50
LONGEST_PAUSE = 120  # seconds; a longer gap between picks is a break
MAX_REPLY = 10_000  # characters

# Picks and live holds both use up a question's places.
_HAS_ROOM = """q.verdicts < q.wanted AND q.verdicts + (
    SELECT count(*) FROM answers AS held INDEXED BY one_answer_each
    WHERE held.question = q.id AND held.undone_at IS NULL AND held.outcome IS NULL AND held.shown_at > :stale
) < q.wanted"""
_IS_NEW = """q.id NOT IN flagged AND NOT EXISTS (
    SELECT 1 FROM answers INDEXED BY one_answer_each
    WHERE question = q.id AND labeler = :labeler AND undone_at IS NULL
)"""


class BadAnswer(ValueError):
    """An answer that fits no question that was handed out, or a reply that cannot be stored."""


class Task(NamedTuple):
    """Collect answers into `pool`, on the questions of `origin`, until it has `total` that count."""

    origin: str
    pool: str
    total: int
    instruction: str = ""
    is_mixed: bool = False  # whether picks made under other instructions count

    @property
    def counted(self) -> Selection:
        return Selection(self.pool, instruction=None if self.is_mixed else self.instruction)


class Showing(NamedTuple):
    """All that a labeler learns of a question: nothing tells its purpose or its candidates' sources."""

    ticket: str
    prompt: str
    cards: list[str]
    cut: list[bool]  # whether each card hit the token limit


class Progress(NamedTuple):
    picks: int  # with the answers of "all bad" that count
    total: int
    seconds_left: float | None


class _Issued(NamedTuple):
    pool: str
    prompt: str
    candidates: list[str]
    cut: list[int]
    order: list[int]  # the candidate on each card


@dataclass
class Desk:
    store: Store
    task: Task | None = None
    hold_seconds: float = 600  # how long an unanswered question stays with the person who has it
    known_origin: str | None = None
    known_share: float = 0.05
    clock: Callable[[], float] = time.time

    def question_for(self, labeler: str) -> Showing | None:
        """The person's pending question, or else a new one. None when there is nothing to ask now."""
        task, now = self.task, self.clock()
        if task is None or self.store.halt_reason():
            return None
        terms = task._asdict() | {
            "labeler": labeler,
            "stale": now - self.hold_seconds,
            "known": self.known_origin if task.pool == PEOPLE else None,
        }
        with self.store.transaction():
            ticket = self._pending(terms, now) or self._hand_out(task, labeler, terms)
            self.store.rows(
                "UPDATE answers SET instruction = ?1 WHERE ticket = ?2 AND instruction IS NOT ?1",
                [task.instruction, ticket],
            )
        return self._showing(ticket) if ticket else None

    def answer(self, ticket: str, outcome: Outcome, card: int | None = None, note: str = "") -> bool:
        """False if the ticket was answered before: the first answer stands, even after it is undone."""
        with self.store.transaction():
            order = self._issued(ticket).order
            if outcome == "pick" and card not in range(len(order)):
                raise BadAnswer(f"a pick needs a card from 0 to {len(order) - 1}")
            best = order[card] if outcome == "pick" and card is not None else None
            return self._record(ticket, outcome, best, note=note or None)

    def write(self, ticket: str, text: str) -> bool:
        """Answer with a reply of the person's own. One that repeats a card is a pick of that card."""
        text = tidy_reply(text)
        with self.store.transaction():
            issued = self._issued(ticket)
            if issued.pool not in (PEOPLE, KNOWN):
                raise BadAnswer("a blind comparison takes no written reply")
            if not text:
                raise BadAnswer("the reply is empty")
            if len(text) > MAX_REPLY:
                raise BadAnswer(f"the reply has {len(text):,} characters, and the limit is {MAX_REPLY:,}")
            if re.search("[\0\ud800-\udfff]", text):
                raise BadAnswer("the reply holds a broken character")
            if same := [index for index in issued.order if tidy_reply(issued.candidates[index]) == text]:
                return self._record(ticket, "pick", same[0])
            return self._record(ticket, "pick", len(issued.candidates), written=text)

    def draft(self, ticket: str) -> str:
        """The reply that was undone to bring this showing back, if there was one."""
        return self.store.value("SELECT draft FROM answers WHERE ticket = ?", [ticket]) or ""

    def undo(self, ticket: str) -> None:
        """Set an answer aside, and show its question again in the same order under a new ticket."""
        with self.store.transaction():
            undone = self.store.rows(
                "UPDATE answers SET undone_at = ? WHERE ticket = ? AND outcome NOT NULL AND undone_at IS NULL"
                " RETURNING question, pool, labeler, shown_order, coalesce(written, '')",
                [self.clock(), ticket],
            )
            for row in undone:
                self._issue(*row)

    def last_ticket(self, labeler: str) -> str | None:
        """Of the person's latest answer in the current task."""
        pools = [self.task.pool] if self.task else []
        latest = [
            row
            for pool in pools + [KNOWN] * (PEOPLE in pools)
            for row in self.store.rows(
                "SELECT answered_at, ticket FROM answers WHERE labeler = ? AND pool = ?"
                " AND undone_at IS NULL AND answered_at NOT NULL ORDER BY answered_at DESC LIMIT 1",
                [labeler, pool],
            )
        ]
        return max(latest)[1] if latest else None

    def progress(self) -> Progress | None:
        """The time left follows the whole team's recent pace."""
        if (task := self.task) is None:
            return None
        picks = self.store.count_answers(task.counted)
        times = self.store.rows(
            "SELECT answered_at FROM answers INDEXED BY by_time"
            f" WHERE pool = ? AND (outcome = 'pick' OR outcome = 'all_bad' AND pool = '{PEOPLE}')"
            " ORDER BY answered_at DESC LIMIT ?",
            [task.pool, PACE_PICKS],
        )
        gaps = [gap for (later,), (earlier,) in pairwise(times) if (gap := later - earlier) < LONGEST_PAUSE]
        return Progress(picks, task.total, fmean(gaps) * max(0, task.total - picks) if gaps else None)

    def is_in_use(self, seconds: float) -> bool:
        """Whether anyone has yet to answer a question that they were shown in the last `seconds`."""
        sql = "SELECT 1 FROM answers WHERE pool = ? AND answered_at IS NULL AND shown_at > ? LIMIT 1"
        return bool(self.task and self.store.value(sql, [self.task.pool, self.clock() - seconds]))

    def _pending(self, terms: dict[str, object], now: float) -> str | None:
        """A lapsed hold is renewed, unless others have taken the question and no text would be lost.

        An undone question comes back even if the task has moved on to another origin.
        """
        ticket = self.store.value(
            "SELECT ticket FROM answers AS a INDEXED BY by_labeler JOIN questions AS q ON q.id = a.question"
            f" WHERE labeler = :labeler AND pool IN (:pool, '{KNOWN}') AND answered_at IS NULL"
            " AND undone_at IS NULL AND q.id NOT IN flagged"
            " AND (q.origin IN (:origin, :known) OR pool = :pool AND draft NOT NULL)"
            f" AND (shown_at > :stale OR q.purpose = 'known' OR draft != '' OR {_HAS_ROOM})"
            " ORDER BY a.id DESC LIMIT 1",
            terms,
        )
        self.store.rows(
            "UPDATE answers SET shown_at = ? WHERE ticket = ? AND shown_at <= ?",
            [now, ticket, terms["stale"]],
        )
        return ticket

    def _hand_out(self, task: Task, labeler: str, terms: dict[str, object]) -> str | None:
        if self.store.count_answers(task.counted) >= task.total:
            return None
        offers = [(task.pool, f"q.origin = :origin AND {_HAS_ROOM}")]
        if terms["known"] and self._known_is_due(labeler):
            offers.insert(0, (KNOWN, "q.origin = :known"))
        for pool, condition in offers:
            sql = f"SELECT id, candidates FROM questions AS q WHERE {condition} AND {_IS_NEW}"
            for question, texts in self.store.rows(f"{sql} ORDER BY id LIMIT 1", terms):
                count = len(json.loads(texts))
                order = random.SystemRandom().sample(range(count), count)
                return self._issue(question, pool, labeler, json.dumps(order))
        return None

    def _known_is_due(self, labeler: str) -> bool:
        """The jitter keeps their places from being guessed."""
        sql = "SELECT count(*) FROM answers WHERE labeler = ? AND pool = ? AND undone_at IS NULL"
        known, others = (self.store.value(sql, [labeler, pool]) for pool in (KNOWN, PEOPLE))
        return known + random.SystemRandom().random() < self.known_share * (known + others + 1)

    def _issue(self, question: int, pool: str, labeler: str, order: str, draft: str | None = None) -> str:
        ticket = secrets.token_urlsafe(16)
        self.store.rows(
            "INSERT INTO answers (question, pool, labeler, labeler_kind, ticket, shown_order, shown_at,"
            " draft) VALUES (?, ?, ?, 'human', ?, ?, ?, ?)",
            [question, pool, labeler, ticket, order, self.clock(), draft],
        )
        return ticket

    def _issued(self, ticket: str) -> _Issued:
        rows = self.store.rows(
            "SELECT pool, prompt, candidates, cut, shown_order"
            " FROM answers JOIN questions ON questions.id = question WHERE ticket = ?",
            [ticket],
        )
        if not rows:
            raise BadAnswer("this question is not from this run")
        pool, prompt, *lists = rows[0]
        return _Issued(pool, prompt, *map(json.loads, lists))

    def _record(
        self,
        ticket: str,
        outcome: Outcome,
        best: int | None,
        note: str | None = None,
        written: str | None = None,
    ) -> bool:
        return bool(
            self.store.rows(
                "UPDATE answers SET outcome = ?1, best = ?2, note = ?3, written = ?4, answered_at = ?5,"
                " seconds = ?5 - shown_at WHERE ticket = ?6 AND outcome IS NULL RETURNING id",
                [outcome, best, note, written, self.clock(), ticket],
            )
        )

    def _showing(self, ticket: str) -> Showing:
        _, prompt, candidates, cut, order = self._issued(ticket)
        cards = [candidates[index] for index in order]
        return Showing(ticket, as_text(prompt), cards, [index in cut for index in order])
