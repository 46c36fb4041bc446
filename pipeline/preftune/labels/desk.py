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

from preftune.errors import PreftuneError
from preftune.labels.records import tidy_reply
from preftune.labels.store import KNOWN, PEOPLE, Selection, Store

Outcome = Literal["pick", "skip", "all_bad", "flag"]
PACE_PICKS = 50
LONGEST_PAUSE = 120  # seconds; a longer gap between picks is a break
MAX_REPLY = 10_000  # characters

_STANDS = "ticket = ?1 AND outcome NOT NULL AND undone_at IS NULL"
# Picks and live holds both use up a question's places.
_HAS_ROOM = """q.verdicts < q.wanted AND q.verdicts + (
    SELECT count(*) FROM answers AS held INDEXED BY one_answer_each
    WHERE held.question = q.id AND held.undone_at IS NULL AND held.outcome IS NULL AND held.shown_at > :stale
) < q.wanted"""
_IS_NEW = """q.id NOT IN flagged AND NOT EXISTS (
    SELECT 1 FROM answers INDEXED BY one_answer_each
    WHERE question = q.id AND labeler = :labeler AND undone_at IS NULL
)"""
# By its prompt, since an edit to their file gives every known question a new row.
_IS_UNKNOWN = f"""q.prompt NOT IN (
    SELECT prompt FROM answers JOIN questions ON questions.id = question
    WHERE labeler = :labeler AND pool = '{KNOWN}' AND undone_at IS NULL AND answered_at NOT NULL
)"""


class BadAnswer(PreftuneError):
    """An answer that fits no question that was handed out, or a reply that cannot be stored."""


class Task(NamedTuple):
    """Collect answers into `pool`, on the questions of `origin`, until it has `total` that count."""

    origin: str
    pool: str
    total: int
    instruction: str = ""
    is_mixed: bool = False  # whether picks made under other instructions count

    @property
    def is_comparison(self) -> bool:
        return self.pool != PEOPLE

    @property
    def pools(self) -> tuple[str, ...]:
        return (self.pool,) if self.is_comparison else (PEOPLE, KNOWN)

    @property
    def counted(self) -> Selection:
        return Selection(self.pool, instruction=None if self.is_mixed else self.instruction)


class Showing(NamedTuple):
    """All that a labeler learns of a question: nothing tells its purpose or its candidates' sources."""

    ticket: str
    prompt: str
    cards: list[str]
    cut: list[bool]  # whether each card hit the token limit
    text_key: str | None  # of the prompt before it was trimmed


class Progress(NamedTuple):
    picks: int  # with the answers of "all bad", and never above the total
    total: int
    seconds_left: float | None


class _Issued(NamedTuple):
    pool: str
    labeler: str
    prompt: str
    text_key: str | None
    candidates: list[str]
    cut: list[int]
    order: list[int]  # the candidate on each card


@dataclass
class Desk:
    store: Store
    task: Task | None = None  # None once its answers are being used
    hold_seconds: float = 600  # how long an unanswered question stays with the person who has it
    known_origin: str | None = None
    known_share: float = 0.05
    clock: Callable[[], float] = time.time

    def question_for(self, labeler: str) -> Showing | None:
        """The person's pending question, or else a new one. None when there is nothing to ask now."""
        with self.store.transaction():
            if (task := self.task) is None:
                return None
            now, is_halted = self.clock(), bool(self.store.halt_reason())
            terms = task._asdict() | {
                "labeler": labeler,
                "stale": now - self.hold_seconds,
                "known": None if task.is_comparison else self.known_origin,
                "comparing": task.is_comparison,
                "halted": is_halted,
            }
            ticket = self._pending(terms, now) or (not is_halted and self._hand_out(task, labeler, terms))
            self.store.rows(
                "UPDATE answers SET instruction = ?1 WHERE ticket = ?2 AND instruction IS NOT ?1",
                [task.instruction, ticket],
            )
        return self.showing(ticket) if ticket else None

    def showing(self, ticket: str) -> Showing:
        _, _, prompt, key, candidates, cut, order = self._issued(ticket)
        cards = [candidates[index] for index in order]
        return Showing(ticket, prompt, cards, [index in cut for index in order], key)

    def require_holder(self, ticket: str, labeler: str) -> None:
        """A tab may have been open since before someone else signed in."""
        if (holder := self._issued(ticket).labeler) != labeler:
            raise BadAnswer(f"that question was for {holder}, and you are now {labeler}")

    def hand_over(self, ticket: str, labeler: str, successor: str) -> None:
        """The question on screen stays when its person takes a name, unless that name has answered it."""
        self.store.rows(
            "UPDATE OR IGNORE answers SET labeler = ? WHERE ticket = ? AND labeler = ? AND outcome IS NULL",
            [successor, ticket, labeler],
        )

    def answer(self, ticket: str, outcome: Outcome, card: int | None = None, note: str = "") -> bool:
        """False if the ticket was answered before: the first answer stands, even after it is undone."""
        with self.store.transaction():
            pool, *_, order = self._issued(ticket)
            if pool not in (PEOPLE, KNOWN) and not self._is_open(pool) and not self._is_answered(ticket):
                raise BadAnswer("the comparisons were already complete")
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
        """Set an answer aside, so that its question comes back. Refused if that could not be shown."""
        with self.store.transaction():
            if not self._is_open(self._issued(ticket).pool):
                raise BadAnswer("it is too late to undo that: these answers are complete")
            if self.store.value(f"SELECT 1 FROM answers WHERE {_STANDS}", [ticket]):
                self.reopen(ticket)

    def reopen(self, ticket: str) -> str:
        """Inside a transaction. Returns the ticket of a new showing, with the cards in the same order."""
        undone = self.store.rows(
            f"UPDATE answers SET undone_at = ?2 WHERE {_STANDS}"
            " RETURNING question, pool, labeler, shown_order, coalesce(written, '')",
            [ticket, self.clock()],
        )
        if not undone:
            raise BadAnswer("that answer has been changed since")
        if self.store.value("SELECT 1 FROM flagged WHERE question = ?", [undone[0][0]]):
            raise BadAnswer("someone has flagged that question")
        return self._issue(*undone[0])

    def last_ticket(self, labeler: str) -> str | None:
        """Of the person's latest answer in the current task."""
        pools = task.pools if (task := self.task) else ()
        latest = [
            row
            for pool in pools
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
        picks = min(self.store.count_answers(task.counted), task.total)
        times = self.store.rows(
            "SELECT answered_at FROM answers INDEXED BY by_time"
            " WHERE pool = ? AND outcome IN ('pick', 'all_bad') ORDER BY answered_at DESC LIMIT ?",
            [task.pool, PACE_PICKS],
        )
        gaps = [gap for (later,), (earlier,) in pairwise(times) if (gap := later - earlier) < LONGEST_PAUSE]
        return Progress(picks, task.total, fmean(gaps) * (task.total - picks) if gaps else None)

    def close_if_complete(self, reading_seconds: float, undo_seconds: float) -> bool:
        """Once the answers are in, and people have had these times to finish reading and to undo."""
        with self.store.transaction():  # so that no undo falls between the count and the close
            task, now = self.task, self.clock()
            sql = "SELECT 1 FROM answers WHERE pool = ?1 AND answered_at"
            if task and not (
                self.store.count_answers(task.counted) < task.total
                or self.store.value(f"{sql} IS NULL AND shown_at > ?2", [task.pool, now - reading_seconds])
                or self.store.value(f"{sql} > ?2", [task.pool, now - undo_seconds])
            ):
                self.task = None
            return self.task is None

    def _is_open(self, pool: str) -> bool:
        return bool((task := self.task) and pool in task.pools)

    def _is_answered(self, ticket: str) -> bool:
        return bool(self.store.value("SELECT outcome FROM answers WHERE ticket = ?", [ticket]))

    def _pending(self, terms: dict[str, object], now: float) -> str | None:
        """A lapsed hold is renewed, unless others have taken the question and no text would be lost.

        An undone question comes back even during a halt, or if the task has moved on to another origin.
        """
        ticket = self.store.value(
            "SELECT ticket FROM answers AS a INDEXED BY by_labeler JOIN questions AS q ON q.id = a.question"
            f" WHERE labeler = :labeler AND pool IN (:pool, iif(:comparing, '', '{KNOWN}'))"
            " AND answered_at IS NULL AND undone_at IS NULL AND q.id NOT IN flagged"
            " AND (q.origin IN (:origin, :known) AND NOT :halted OR draft NOT NULL)"
            f" AND (shown_at > :stale OR q.purpose = 'known' OR draft != '' OR {_HAS_ROOM})"
            " ORDER BY draft IS NULL, a.id DESC LIMIT 1",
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
            offers.insert(0, (KNOWN, f"q.origin = :known AND {_IS_UNKNOWN}"))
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
            "SELECT pool, labeler, prompt, text_key, candidates, cut, shown_order"
            " FROM answers JOIN questions ON questions.id = question WHERE ticket = ?",
            [ticket],
        )
        if not rows:
            raise BadAnswer("this question is not from this run")
        pool, labeler, prompt, key, *lists = rows[0]
        return _Issued(pool, labeler, prompt, key, *map(json.loads, lists))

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
