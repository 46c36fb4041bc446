"""Answers from a file into the store: all of them or none, none twice, and a correction replaces."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.labels.formats.ballot import Columns
from preftune.labels.reading import Entry, Reading, read_labels
from preftune.labels.records import EXAMPLES, IMPORTED, PEOPLE, Answer, Example, Question, Rejection
from preftune.labels.store import Store


class _Stored(NamedTuple):
    """An answer as the store keeps it. An example is a reply written to a question with no candidates."""

    prompt: str
    candidates: Sequence[str]
    best: int | None = None  # None for "all bad"
    written: str | None = None
    cut: Sequence[int] = ()

    @property
    def question(self) -> str:
        return digest(self.prompt, sorted(self.candidates))

    @property
    def winner(self) -> str | None:
        return None if self.best is None else [*self.candidates, self.written][self.best]


class _Held(NamedTuple):
    id: int
    winner: str | None
    labeler: str
    file: str | None  # that it was imported from
    is_undone: bool


def import_labels(
    store: Store, path: Path, columns: Columns, pools: Sequence[str] = (), replace: bool = False
) -> Reading:
    """The result's entries are those that were added. `pools` hold the model's picks that are in use.

    Another answer to a stored question is a correction if it has the same labeler's name, if it comes
    unnamed from a file of the same name, or with `replace`.
    """
    reading = read_labels(path, columns)
    with store.transaction():
        held, added = _held(store, pools), []
        for entry in _without_repeated_examples(reading):
            stored = _stored(entry.answer)
            earlier = held[stored.question]
            # A pick is a vote, so each labeler's counts. An example is the same whoever brings it.
            own = _by("" if isinstance(entry.answer, Example) else entry.labeler, earlier)
            if same := next((answer for answer in own if answer.winner == stored.winner), None):
                earlier.remove(same)
                reading.dropped["already in the run"].append(entry.row)
            else:
                added.append((entry, earlier))
        for entry, earlier in added:  # only now is it known which stored answers the file no longer has
            if rival := next(
                (answer for answer in _by(entry.labeler, earlier) if not answer.is_undone), None
            ):
                if not (replace or entry.labeler or (rival.file == path.name and not rival.labeler)):
                    raise PreftuneError(
                        f"{path} row {entry.row} gives another answer to a question that the run has. If the "
                        "file is a correction, add --replace. If it is someone else's, add --labeler NAME"
                    )
                earlier.remove(rival)
                store.rows("UPDATE answers SET undone_at = ? WHERE id = ?", [time.time(), rival.id])
                reading.corrected += 1
        reading.entries = [entry for entry, _ in added]
        _add(store, reading.entries, path.name)
        if reading.entries:
            _close_answered(store, {_stored(entry.answer).question for entry in reading.entries})
    return reading


def _close_answered(store: Store, answered: set[str]) -> None:
    """Questions that went out for labeling elsewhere are not asked again in the app."""
    rows = store.rows("SELECT id, prompt, candidates FROM questions WHERE verdicts < wanted")
    store.write_many(
        "UPDATE questions SET wanted = wanted - 1 WHERE id = ? AND purpose = 'train'",
        ([id] for id, prompt, texts in rows if _Stored(prompt, json.loads(texts)).question in answered),
    )


def _without_repeated_examples(reading: Reading) -> Iterator[Entry]:
    seen = set()
    for entry in reading.entries:
        if isinstance(entry.answer, Example):
            if entry.answer in seen:
                reading.dropped["repeats an earlier row"].append(entry.row)
                continue
            seen.add(entry.answer)
        yield entry


def _stored(answer: Answer) -> _Stored:
    if isinstance(answer, Example):
        return _Stored(answer.prompt, [], 0, answer.reply)
    if isinstance(answer, Rejection):
        return _Stored(answer.prompt, answer.candidates)
    if answer.written:
        return _Stored(answer.prompt, answer.candidates[:-1], answer.best, answer.candidates[-1], answer.cut)
    return _Stored(answer.prompt, answer.candidates, answer.best, cut=answer.cut)


def _held(store: Store, pools: Sequence[str]) -> dict[str, list[_Held]]:
    """By question. Answers that people have set aside are among them, so that they do not come back."""
    held = defaultdict(list)
    for id, prompt, texts, best, written, labeler, file, undone_at in store.rows(
        "SELECT answers.id, prompt, candidates, best, written, labeler, note, undone_at"
        " FROM answers JOIN questions ON questions.id = question WHERE outcome IN ('pick', 'all_bad')"
        " AND (pool = ? OR undone_at IS NULL AND pool IN (SELECT value FROM json_each(?)))",
        [PEOPLE, json.dumps([IMPORTED, EXAMPLES, *pools])],
    ):
        stored = _Stored(prompt, json.loads(texts), best, written)
        held[stored.question].append(_Held(id, stored.winner, labeler, file, bool(undone_at)))
    return held


def _by(labeler: str, answers: list[_Held]) -> list[_Held]:
    """Those that may be this labeler's, likeliest first. An unnamed answer in a file may be anyone's."""
    return sorted((a for a in answers if labeler in (a.labeler, "")), key=lambda a: (a.is_undone, a.labeler))


def _add(store: Store, entries: list[Entry], file: str) -> None:
    questions, answers, now = [], [], time.time()
    for position, (_, answer, labeler) in enumerate(entries, store.next_position(IMPORTED)):
        prompt, candidates, best, written, cut = _stored(answer)
        pool, outcome = IMPORTED if candidates else EXAMPLES, "all_bad" if best is None else "pick"
        questions.append(Question(position, prompt, candidates, wanted=0, cut=cut))
        answers.append((pool, labeler, outcome, best, written, file, now, IMPORTED, position))
    store.add_questions(IMPORTED, "train", questions)
    store.write_many(
        "INSERT INTO answers (question, pool, labeler, labeler_kind, outcome, best, written, note,"
        " answered_at) SELECT id, ?, ?, 'imported', ?, ?, ?, ?, ? FROM questions"
        " WHERE origin = ? AND position = ?",
        answers,
    )
