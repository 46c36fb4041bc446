"""Picks from a file into the store: all of them or none, and none twice."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from preftune.digest import digest
from preftune.labels.formats.ballot import Columns
from preftune.labels.reading import Label, Reading, read_labels
from preftune.labels.store import IMPORTED, PEOPLE, Question, Store


def import_labels(store: Store, path: Path, columns: Columns, pool: str = PEOPLE) -> Reading:
    """The result's labels are those that were added. `pool` holds the run's own picks."""
    reading = read_labels(path, columns)
    with store.transaction():
        held, labels, reading.labels = _held(store, pool), reading.labels, []
        for label in labels:
            if _take(held.get(_content(*label.pick[:3])), label.labeler):
                reading.dropped["already in the run"].append(label.row)
            else:
                reading.labels.append(label)
        _add(store, reading.labels, path.name)
    return reading


def _content(prompt: str, candidates: Sequence[str], best: int) -> str:
    return digest(prompt, sorted(candidates), candidates[best])


def _held(store: Store, pool: str) -> dict[str, Counter[str]]:
    """Who has made each pick, and how often. Picks that were set aside must not come back as imports."""
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for prompt, texts, best, labeler in store.rows(
        "SELECT prompt, candidates, best, labeler FROM answers JOIN questions ON questions.id = question"
        " WHERE outcome = 'pick' AND pool IN (?, ?)",
        [IMPORTED, pool],
    ):
        held[_content(prompt, json.loads(texts), best)][labeler] += 1
    return held


def _take(labelers: Counter[str] | None, labeler: str) -> bool:
    """Whether a stored pick accounts for this one. An unnamed pick in the file may be anyone's."""
    for name, count in (labelers or {}).items():
        if labelers and count and labeler in (name, ""):
            labelers[name] -= 1
            return True
    return False


def _add(store: Store, labels: list[Label], file: str) -> None:
    start, now = store.next_position(IMPORTED), time.time()
    questions = (Question(n, *label.pick[:2], wanted=0) for n, label in enumerate(labels, start))
    store.add_questions(IMPORTED, "train", questions)
    store.write_many(
        "INSERT INTO answers (question, pool, labeler, labeler_kind, outcome, best, note, answered_at)"
        " SELECT id, origin, ?, 'imported', 'pick', ?, ?, ? FROM questions WHERE origin = ? AND position = ?",
        ((label.labeler, label.pick.best, file, now, IMPORTED, n) for n, label in enumerate(labels, start)),
    )
