"""Our own export, and any table with a column for each candidate."""

from preftune.data.tables import Row
from preftune.errors import PreftuneError
from preftune.labels.formats import extras
from preftune.labels.formats.ballot import Ballot, Columns, Index, Vote, from_fields
from preftune.labels.records import Example, Rejection


def read_listed(row: Row, columns: Columns) -> Ballot | Rejection | Example:
    """`candidates` is a list, and `best` counts from 0."""
    best = row.value("best")
    if not isinstance(row.value("candidates"), list):
        raise PreftuneError(f"{row.place}: 'candidates' must be a list of texts")
    choice = Index(best) if type(best) is int and columns.counts_from is None else best
    ballot = Ballot(row.prompt("prompt"), [*row.texts("candidates")], [Vote(choice)])
    return extras.read(row, ballot, row.cells.get("reply"))


def read_table(row: Row, columns: Columns) -> Ballot:
    votes = []
    for name in columns.best or ["best"]:
        if name == "best" and name not in row.cells:
            raise PreftuneError(
                f"{row.place} has no column 'best': name it with --best. It has: {', '.join(row.cells)}"
            )
        value = row.value(name)
        labeler = name if len(columns.best) > 1 else str(row.cells.get("labeler") or "")
        votes += [Vote(choice, labeler) for choice in (value if isinstance(value, list) else [value])]
    return from_fields(row, columns, votes)
