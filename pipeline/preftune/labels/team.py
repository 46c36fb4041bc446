"""A team's files: who may sign in, and the questions with known answers."""

import json
import secrets
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from preftune.data.files import read_text
from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.labels.formats.ballot import Columns
from preftune.labels.reading import read_labels
from preftune.labels.store import Question, Store

MAX_NAME = 40
NAME_SIGNS = " .'@-_\u200c\u200d"  # the last two shape letters in Persian and Indic scripts
NAME_RULE = "a name has up to 40 letters, digits, spaces or . ' @ - _, and starts with a letter or digit"
MAX_CARDS = 9  # one key each


def clean_name(name: str) -> str | None:
    """One person is one labeler, however they capitalise or space their name. None if it is no name."""
    name = " ".join(unicodedata.normalize("NFC", name).split()).lower().replace("\u2019", "'")
    is_spelled = all(unicodedata.category(sign)[0] in "LMN" or sign in NAME_SIGNS for sign in name)
    return name if is_spelled and len(name) <= MAX_NAME and (name[:1].isalnum() or name[:1] == "_") else None


def read_logins(path: Path) -> dict[str, str]:
    """One `name:password` a line. An error never quotes a line, since it may hold a password."""
    logins: dict[str, str] = {}
    for number, line in enumerate(read_text(path, max_mib=1).splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        given, _, password = line.partition(":")
        name = clean_name(given)
        if not password.strip():
            raise PreftuneError(f"{path} line {number} is not name:password")
        if name is None or name in logins:
            raise PreftuneError(f"{path} line {number}: {'this name is used twice' if name else NAME_RULE}")
        logins[name] = password.strip()
    if not logins:
        raise PreftuneError(f"{path} has no logins: write one name:password a line")
    return logins


def password_matches(logins: dict[str, str], name: str, password: str) -> bool:
    return secrets.compare_digest(logins.get(name, "").encode(), password.encode()) and name in logins


def add_known_questions(store: Store, path: Path) -> str:
    """From any file that `preftune import` reads without options. Returns their origin.

    Written replies are left out, since their extra card would give the question away.
    """
    questions = []
    labels = [label for label in read_labels(path, Columns()).labels if not label.pick.written]
    if not labels:
        raise PreftuneError(f"{path} has no known answers: each needs candidates and a pick of one")
    for position, label in enumerate(labels):
        prompt, candidates, best, *_ = label.pick
        if len(candidates) > MAX_CARDS:
            raise PreftuneError(f"{path} row {label.row} has more than {MAX_CARDS} candidates")
        right = [index for index, text in enumerate(candidates) if text == candidates[best]]
        questions.append(Question(position, prompt, candidates, marked=right, cut=label.pick.cut))
    origin = digest(questions)
    store.add_questions(origin, "known", questions)
    store.write_many(  # a corrected file also corrects the marks of those who have answered
        "UPDATE questions SET marked = ? WHERE id = ?",
        _corrections(store, {(q.prompt, json.dumps(q.candidates)): q.marked for q in questions}),
    )
    return origin


def _corrections(store: Store, right: Mapping[tuple[str, str], Sequence[int]]) -> list[tuple[str, int]]:
    rows = store.rows("SELECT id, prompt, candidates FROM questions WHERE purpose = 'known'")
    return [(json.dumps(right[prompt, texts]), id) for id, prompt, texts in rows if (prompt, texts) in right]
