"""Rows from JSON, JSONL, Parquet and CSV files, as people and programs save them."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from preftune.data import conversations
from preftune.data.files import MAX_FILE_MIB, read_text, suffix, too_large
from preftune.errors import PreftuneError, first_line

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
SEPARATORS = ",;\t|"
HEADER_SEARCH_ROWS = 20
MAX_ROW_CHARACTERS = 1_000_000
MAX_NESTING = 20


class Row(NamedTuple):
    path: str
    number: int  # from 1: a JSONL file's line, a spreadsheet's row, or the place in a list
    cells: dict[str, Any]  # by `column_key`

    @property
    def place(self) -> str:
        return f"{self.path} row {self.number}"

    def value(self, column: str) -> Any:
        if column_key(column) not in self.cells:
            raise PreftuneError(f"{self.place} has no {column!r}, only: {', '.join(self.cells)}")
        return self.cells[column_key(column)]

    def texts(self, column: str) -> list[str]:
        """A cell that holds a text, a list of texts, or nothing."""
        value = self.value(column)
        texts = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(text, str) for text in texts):
            raise PreftuneError(f"{self.place}: {column!r} is not text")
        return texts

    def prompt(self, column: str) -> str:
        """From a text, a list of sentences, or a list of chat messages."""
        value = self.value(column)
        return conversations.pack(value) if conversations.is_messages(value) else " ".join(self.texts(column))


@lru_cache(1024)
def column_key(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def make_row(path: str, number: int, cells: Mapping[str, Any]) -> Row:
    row = Row(path, number, {column_key(name): value for name, value in cells.items()})
    if len(row.cells) < len(cells):
        _require_distinct(row.place, cells)
    return row


def read_rows(path: Path, *columns: str) -> Iterator[Row]:
    """A CSV's header is the row that has one of `columns`, which also tells its separator."""
    kind = suffix(path)
    if kind not in TABLE_SUFFIXES:
        raise PreftuneError(f"cannot read {path}: its name must end in one of {', '.join(TABLE_SUFFIXES)}")
    if kind == ".parquet":
        records = _parquet_records(path)
    elif kind.endswith("sv"):
        records = _csv_records(path, read_text(path), columns)
    else:
        records = _json_records(path, read_text(path))
    return checked_rows(path, records)


def checked_rows(source: Path | str, records: Iterable[tuple[int, Any]]) -> Iterator[Row]:
    """Every source of rows keeps to the same limits."""
    total = 0
    for number, cells in records:
        try:
            if not isinstance(cells, dict):
                raise ValueError("is not a JSON object")
            total += (size := _measure(cells, MAX_NESTING))
            if size > MAX_ROW_CHARACTERS:
                raise ValueError(f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
        except UnicodeError:
            raise PreftuneError(f"{source} row {number} is not valid JSON: it has half a character") from None
        except ValueError as error:
            raise PreftuneError(f"{source} row {number} {error}") from None
        if total > MAX_FILE_MIB << 20:
            raise too_large(source)
        yield make_row(str(source), number, cells)


def _measure(value: Any, levels: int) -> int:
    """In characters, with anything but text counting 1."""
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # JSON can spell half a character
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if not levels:
        raise ValueError(f"is nested deeper than the limit of {MAX_NESTING} levels")
    return 1 + sum(
        _measure(item, levels - 1) for item in (value.values() if isinstance(value, dict) else value)
    )


def _require_distinct(place: str, names: Iterable[str]) -> None:
    seen = set()
    for key in filter(None, map(column_key, names)):
        if key in seen:
            raise PreftuneError(f"{place} has two columns named {key!r}")
        seen.add(key)


def _json_records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """One array, or one object a line: programs give either the name .json."""
    if text.lstrip(" \t\r\n").startswith("[") and suffix(path) == ".json":
        yield from enumerate(_parse(text, str(path)), 1)
        return
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            yield number, _parse(line, f"{path} row {number}")


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise PreftuneError(f"{place} is nested deeper than the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise PreftuneError(f"{place} is not valid JSON: {error}") from None


def _parquet_records(path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow  # slow to import, and only this format needs it
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > MAX_FILE_MIB << 20:
                raise too_large(path)
            yield from enumerate((row for batch in file.iter_batches(256) for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise PreftuneError(f"cannot read {path}: {first_line(error)}") from None


def _csv_records(path: Path, text: str, columns: tuple[str, ...]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    header, separator, title_rows = _find_header(path, text, columns)
    # A reply's leading space is its own, unless the header too has one after every separator.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    number = title_rows
    try:
        header = next(islice(reader, title_rows, None))
        _require_distinct(str(path), header)
        number += 1
        for cells in reader:
            number += 1  # as a spreadsheet counts: a quoted line break starts no row
            if any(cell.strip() for cell in cells[len(header) :]):
                raise PreftuneError(
                    f"{path} row {number} has more cells than the header: "
                    f"put text with {separator!r} in double quotes"
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield number, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise PreftuneError(f"{path} row {number + 1} is not valid CSV: {error}") from None


def _find_header(path: Path, text: str, columns: tuple[str, ...]) -> tuple[list[str], str, int]:
    """The header, its separator, and the count of rows above it. The widest reading wins."""
    start, wanted = text[:MAX_ROW_CHARACTERS], set(map(column_key, columns))
    readings = [
        (cells, separator, index)
        for separator in ("\t" if suffix(path) == ".tsv" else "") + SEPARATORS
        for index, cells in enumerate(
            islice(csv.reader(io.StringIO(start, newline=""), delimiter=separator), HEADER_SEARCH_ROWS)
        )
        if wanted.intersection(map(column_key, cells))
    ]
    if not readings:
        raise PreftuneError(f"{path} has no header row with a column named {' or '.join(map(repr, columns))}")
    return max(readings, key=lambda reading: (len(reading[0]), -reading[2]))
