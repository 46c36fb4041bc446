"""The columns that our export adds to a row of candidates, when the run has more than plain picks."""

from preftune.data.tables import Row
from preftune.errors import PreftuneError
from preftune.labels.formats.ballot import Ballot
from preftune.labels.formats.examples import make_example
from preftune.labels.records import Example, Rejection


def read(row: Row, ballot: Ballot, reply: object) -> Ballot | Rejection | Example:
    """`reply` is the row's cell of that name."""
    texts = [text for text in ballot.candidates if text is not None]
    has_pick = row.cells.get("best") not in (None, "")
    if reply and not texts and not has_pick:
        return make_example(ballot.prompt, reply)
    if is_set(row, "all_bad") and texts:
        if has_pick:
            raise PreftuneError(f"{row.place} has both a pick and 'all_bad': empty one of them")
        return Rejection(ballot.prompt, texts)
    return ballot._replace(written=is_set(row, "written"), cut=_cut(row, len(ballot.candidates)))


def is_set(row: Row, name: str) -> bool:
    value = str(row.cells.get(name) or "").strip().casefold()
    if value not in ("true", "1", "false", "0", ""):
        raise PreftuneError(f"{row.place}: {name!r} must be true, false or empty, not {value[:40]!r}")
    return value in ("true", "1")


def _cut(row: Row, count: int) -> list[int]:
    cell = row.cells.get("cut")
    places = list(map(str, cell)) if isinstance(cell, list) else [] if cell is None else str(cell).split()
    if not set(places) <= set(map(str, range(count))):
        raise PreftuneError(f"{row.place}: 'cut' must list candidates' numbers, from 0 to {count - 1}")
    return list(map(int, places))
