"""Picks from a file into the store: all of them or none, none twice, and a correction replaces."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.labels.formats.ballot import Columns
from preftune.labels.reading import Label, Reading, read_labels
from preftune.labels.store import IMPORTED, PEOPLE, Question, Store


class _Held(NamedTuple):
    id: int
    winner: str
    labeler: str
    file: str | None  # that it was imported from
    is_undone: bool


def import_labels(
    store: Store, path: Path, columns: Columns, pools: Sequence[str] = (), replace: bool = False
) -> Reading:
    """The result's labels are those that were added. `pools` hold the model's picks that are in use.

    Another answer to a stored question is a correction if it has the same labeler's name, if it comes
    unnamed from a file of the same name, or with `replace`.
    """
    reading = read_labels(path, columns)
    with store.transaction():
        held, added = _held(store, pools), []
        for label in reading.labels:
            earlier = held[_question(*label.pick[:2])]
            winner = label.pick.candidates[label.pick.best]
            if same := next((pick for pick in _by(label, earlier) if pick.winner == winner), None):
                earlier.remove(same)
                reading.dropped["already in the run"].append(label.row)
            else:
                added.append((label, earlier))
        for label, earlier in added:  # only now is it known which stored picks the file no longer has
            if rival := next((pick for pick in _by(label, earlier) if not pick.is_undone), None):
                if not (replace or label.labeler or (rival.file == path.name and not rival.labeler)):
                    raise PreftuneError(
                        f"{path} row {label.row} gives another answer to a question that the run has. If the "
                        "file is a correction, add --replace. If it is someone else's, add --labeler NAME"
                    )
                earlier.remove(rival)
                store.rows("UPDATE answers SET undone_at = ? WHERE id = ?", [time.time(), rival.id])
                reading.corrected += 1
        reading.labels = [label for label, _ in added]
        _add(store, reading.labels, path.name)
    return reading


def _question(prompt: str, candidates: Sequence[str]) -> str:
    return digest(prompt, sorted(candidates))


def _held(store: Store, pools: Sequence[str]) -> dict[str, list[_Held]]:
    """By question. Picks that people have set aside are among them, so that they do not come back."""
    held = defaultdict(list)
    for id, prompt, texts, best, labeler, file, undone_at in store.rows(
        "SELECT answers.id, prompt, candidates, best, labeler, note, undone_at"
        " FROM answers JOIN questions ON questions.id = question WHERE outcome = 'pick'"
        " AND (pool = ? OR undone_at IS NULL AND pool IN (SELECT value FROM json_each(?)))",
        [PEOPLE, json.dumps([IMPORTED, *pools])],
    ):
        candidates = json.loads(texts)
        held[_question(prompt, candidates)].append(
            _Held(id, candidates[best], labeler, file, bool(undone_at))
        )
    return held


def _by(label: Label, picks: list[_Held]) -> list[_Held]:
    """Those that may be this labeler's, likeliest first. An unnamed pick in a file may be anyone's."""
    return sorted(
        (p for p in picks if label.labeler in (p.labeler, "")), key=lambda p: (p.is_undone, p.labeler)
    )


def _add(store: Store, labels: list[Label], file: str) -> None:
    start, now = store.next_position(IMPORTED), time.time()
    questions = (Question(n, *label.pick[:2], wanted=0) for n, label in enumerate(labels, start))
    store.add_questions(IMPORTED, "train", questions)
    store.write_many(
        "INSERT INTO answers (question, pool, labeler, labeler_kind, outcome, best, note, answered_at)"
        " SELECT id, origin, ?, 'imported', 'pick', ?, ?, ? FROM questions WHERE origin = ? AND position = ?",
        ((label.labeler, label.pick.best, file, now, IMPORTED, n) for n, label in enumerate(labels, start)),
    )
