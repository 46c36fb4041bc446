"""Our own CSV, in which no text can become a formula and every text reads back exactly."""

import re

from preftune.data.conversations import Messages, pack
from preftune.data.tables import Row
from preftune.errors import PreftuneError
from preftune.labels.formats import extras
from preftune.labels.formats.ballot import Ballot, Columns, Vote
from preftune.labels.records import Example, Rejection

# This column tells our files from those in which a leading apostrophe is the user's own.
FORMAT_COLUMN = "format"
PLAIN_FORMAT, FORMAT_WITH_EXTRAS = FORMATS = "preftune 1", "preftune 2"
_NEEDS_GUARD = re.compile(r"\Z|['\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
# In a conversation's cell, a line such as [user] begins a turn. Text that looks like one gets a backslash.
_TURN = re.compile(r"(?:\A|\n)\[(\w+)\]\n")
_LIKE_A_TURN = r"(?m)^{}(?=\\*\[\w+\]$)"


def guard(text: str) -> str:
    """Empty text is guarded too, to tell it from no candidate."""
    return "'" + text if _NEEDS_GUARD.match(text) else text


def transcript(turns: Messages) -> str | None:
    """None if a role is no plain word, and would not read back."""
    escaped = [re.sub(_LIKE_A_TURN.format(""), r"\\", turn["content"]) for turn in turns]
    text = "\n".join(f"[{turn['role']}]\n{content}" for turn, content in zip(turns, escaped, strict=True))
    return text if all(re.fullmatch(r"\w+", turn["role"]) for turn in turns) else None


def _prompt(row: Row) -> str:
    text = row.prompt("prompt").removeprefix("'")
    if not extras.is_set(row, "conversation"):
        return text
    before, *parts = _TURN.split(text)
    if before or not parts:
        raise PreftuneError(f"{row.place}: a conversation must begin with a line such as [user]")
    contents = (re.sub(_LIKE_A_TURN.format(r"\\"), "", content) for content in parts[1::2])
    return pack([{"role": role, "content": text} for role, text in zip(parts[::2], contents, strict=True)])


def read(row: Row, columns: Columns) -> Ballot | Rejection | Example:
    is_pair = "chosen" in row.cells
    numbered = [name for name in row.cells if name.startswith("candidate_")]
    names = ["chosen", "rejected"] if is_pair else sorted(numbered, key=lambda name: (len(name), name))
    texts = [row.prompt(name).removeprefix("'") if row.value(name) else None for name in names]
    best = "chosen" if is_pair else str(row.value("best")).strip()
    choice = f"candidate_{best}" if best.isdigit() else best
    ballot = Ballot(_prompt(row), texts, [Vote(choice)], names)
    if row.value(FORMAT_COLUMN) == PLAIN_FORMAT:
        return ballot
    return extras.read(row, ballot, row.cells.get("reply", "").removeprefix("'"))
