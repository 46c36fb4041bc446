"""Our own CSV, in which no text can become a formula and every text reads back exactly."""

import re

from preftune.data.tables import Row
from preftune.labels.formats import extras
from preftune.labels.formats.ballot import Ballot, Columns, Vote
from preftune.labels.records import Example, Rejection

# This column tells our files from those in which a leading apostrophe is the user's own.
FORMAT_COLUMN = "format"
PLAIN_FORMAT, FORMAT_WITH_EXTRAS = FORMATS = "preftune 1", "preftune 2"
_NEEDS_GUARD = re.compile(r"\Z|['\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")


def guard(text: str) -> str:
    """Empty text is guarded too, to tell it from no candidate."""
    return "'" + text if _NEEDS_GUARD.match(text) else text


def read(row: Row, columns: Columns) -> Ballot | Rejection | Example:
    is_pair = "chosen" in row.cells
    numbered = [name for name in row.cells if name.startswith("candidate_")]
    names = ["chosen", "rejected"] if is_pair else sorted(numbered, key=lambda name: (len(name), name))
    texts = [row.prompt(name).removeprefix("'") if row.value(name) else None for name in names]
    best = "chosen" if is_pair else str(row.value("best")).strip()
    choice = f"candidate_{best}" if best.isdigit() else best
    ballot = Ballot(row.prompt("prompt").removeprefix("'"), texts, [Vote(choice)], names)
    if row.value(FORMAT_COLUMN) == PLAIN_FORMAT:
        return ballot
    return extras.read(row, ballot, row.cells.get("reply", "").removeprefix("'"))
