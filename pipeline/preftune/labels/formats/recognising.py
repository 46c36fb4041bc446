"""Which format a row is in."""

from collections.abc import Callable

from preftune.data.tables import Row, column_key
from preftune.errors import PreftuneError
from preftune.labels.formats import (
    argilla,
    examples,
    label_studio,
    openai,
    pairs,
    spreadsheet,
    tabular,
    ultrafeedback,
)
from preftune.labels.formats.ballot import Ballot, Columns, numbered_columns
from preftune.labels.records import Example, Rejection

Reader = Callable[[Row, Columns], Ballot | Rejection | Example]


def header_names(columns: Columns) -> list[str]:
    """A spreadsheet's header row has one of these."""
    named = [*columns.best, *columns.candidates, *filter(None, [columns.reply])]
    return named or ["prompt", "best", "chosen", "candidate_0", *examples.REPLY_NAMES]


def reader_for(row: Row, columns: Columns) -> Reader:
    """Its columns decide, not their cells: a blank row in a file of picks is no example."""
    reader = _pick_reader(row, columns)
    if reader and columns.reply:
        raise PreftuneError(f"{row.place} has candidates or a pick, but --reply is for example replies alone")
    return reader or (examples.read if examples.reply_column(row, columns) else tabular.read_table)


def _pick_reader(row: Row, columns: Columns) -> Reader | None:
    cells = row.cells
    if cells.get(spreadsheet.FORMAT_COLUMN) in spreadsheet.FORMATS:
        return spreadsheet.read
    if "annotations" in cells and isinstance(cells.get("data"), dict):
        return label_studio.read
    if isinstance(cells.get("fields"), dict) or any(
        name.endswith((argilla.FLAT, "_suggestion")) for name in cells
    ):
        return argilla.read
    if columns.candidates:
        return tabular.read_table
    if "candidates" in cells:
        return tabular.read_listed
    if "chosen" in cells and "rejected" in cells:
        return pairs.read
    if isinstance(cells.get("query"), list):
        return openai.read
    if isinstance(cells.get("completions"), list):
        return ultrafeedback.read
    has_pick = bool(columns.best) or "best" in cells.keys() - {column_key(columns.reply)}
    return tabular.read_table if has_pick or numbered_columns(row) else None
