"""What all label formats have in common: a prompt, named candidates, and votes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from preftune.data import conversations
from preftune.data.tables import Row, column_key
from preftune.errors import PreftuneError

PROMPT_NAMES = ("prompt", "instruction", "question", "query")
NUMBERED = re.compile(r"(.*[^\d_])_?(\d+)|(.+)_([a-z])")
CANDIDATE_STEMS = (
    "candidate",
    "response",
    "answer",
    "completion",
    "reply",
    "sample",
    "output",
    "text",
    "option",
)
TIE = "a tie"


class Dropped(Exception):
    """A row or a vote that is well formed but teaches nothing. The message is the reason."""


@dataclass(frozen=True)
class Columns:
    """The user's account of a file, where its names differ from ours."""

    prompt: Sequence[str] = ()  # joined by a blank line
    candidates: Sequence[str] = ()
    best: Sequence[str] = ()  # each is a vote
    counts_from: int | None = None
    ties: Sequence[str] = ()
    where: Sequence[str] = ()  # column=value
    worst: bool = False  # of two candidates, the vote names the worse
    labeler: str = ""
    reply: str = ""  # the column of example replies


class Index(int):
    """A vote that is known to count from 0."""


class Vote(NamedTuple):
    choice: Any  # an `Index`, a `Dropped`, or the file's own value: a number, a name or a text
    labeler: str = ""


class Ballot(NamedTuple):
    prompt: str
    candidates: list[str | None]  # None for an empty cell
    votes: list[Vote]
    names: Sequence[str] = ()
    written: bool = False  # whether a person wrote the last candidate
    cut: Sequence[int] = ()


def from_fields(row: Row, columns: Columns, votes: list[Vote]) -> Ballot:
    """For a row with a field for each candidate."""
    names = [column_key(name) for name in columns.candidates] or _candidate_names(row)
    values = [row.value(name) for name in names]
    if not all(value is None or isinstance(value, str) for value in values):
        raise Dropped("a candidate is not text")
    prompt, texts = find_prompt(row, columns), [value or None for value in values]
    if prompt is None:
        prompt, endings = split_shared([text for text in texts if text])
        texts = [text and endings.pop(0) for text in texts]
    return Ballot(prompt, texts, votes, names)


def find_prompt(row: Row, columns: Columns) -> str | None:
    """None when the candidates carry it. Beside named columns, only `prompt` is taken unasked."""
    known = PROMPT_NAMES[:1] if columns.candidates else PROMPT_NAMES
    names = columns.prompt or [name for name in known if name in row.cells][:1]
    return "\n\n".join(filter(None, map(row.prompt, names))) if names else None


def split_shared(texts: list[str]) -> tuple[str, list[str]]:
    """The prompt that whole texts share, and what follows it in each. The parts rebuild each text."""
    first, last = min(texts, default=""), max(texts, default="")  # what these two share, all share
    shared = first[: next((index for index, letter in enumerate(first) if letter != last[index]), None)]
    if conversations.is_transcript(shared):
        end = shared.rindex(conversations.ASSISTANT_TURN) + len(conversations.ASSISTANT_TURN)
    else:
        end = len(shared)
        while end and (shared[end - 1].isspace() or any(text[end : end + 1].strip() for text in texts)):
            end -= 1
    return shared[:end], [text[end:] for text in texts]


def top(scores: Mapping[Any, float]) -> Any:
    """The key with the highest score, if only one has it."""
    highest = max(scores.values())
    leaders = [key for key, score in scores.items() if score == highest]
    return leaders[0] if len(leaders) == 1 else Dropped(TIE)


def one_question(row: Row, columns: Columns, names: Sequence[str]) -> str | None:
    """Which of a labeling tool's questions holds the preference."""
    asked = list(map(column_key, columns.best))
    found = [name for name in dict.fromkeys(names) if not asked or column_key(name) in asked]
    if len(found) > 1:
        raise PreftuneError(
            f"{row.place} answers several questions: name one of {', '.join(found)} with --best"
        )
    return found[0] if found else None


def numbered_columns(row: Row) -> dict[str, list[str]]:
    """Each family of columns that may be candidates, such as response_a and response_b, by its stem."""
    families = defaultdict(list)
    for name in row.cells:
        if match := NUMBERED.fullmatch(name):
            families[match[1] or match[3]].append((int(match[2]) if match[2] else ord(match[4]), name))
    stems = [stem for stem in CANDIDATE_STEMS if len(families[stem]) > 1]
    return {stem: [name for _, name in sorted(families[stem])] for stem in stems}


def _candidate_names(row: Row) -> list[str]:
    stems = numbered_columns(row)
    if len(stems) != 1 and "candidate" not in stems:
        raise PreftuneError(
            f"{row.place} has no columns candidate_0, candidate_1...: name each with --candidate. "
            f"It has: {', '.join(row.cells)}"
        )
    return next(iter(stems.values()))
