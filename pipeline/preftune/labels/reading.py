"""From a label file of any known format to answers, with an account of all that was left out."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

from preftune.data.tables import Row, column_key, read_rows
from preftune.errors import PreftuneError, first_line
from preftune.labels.formats.ballot import TIE, Ballot, Columns, Dropped, Index, Vote
from preftune.labels.formats.recognising import header_names, reader_for
from preftune.labels.records import Answer, Example, Pick, Rejection

TIES = {"tie", "both", "neither", "equal", "same"}
BLANKS = {"", "none", "skip", "nan", "na", "n/a"}
WHOLE_NUMBER = re.compile(r"(-?\d{1,9})([.,]0*)?")
MAX_CANDIDATES = 64
ROWS_NAMED = 10


class Entry(NamedTuple):
    row: int
    answer: Answer
    labeler: str  # empty when the file does not say


class Label(NamedTuple):
    """An entry that is a pick."""

    row: int
    pick: Pick
    labeler: str


@dataclass
class Reading:
    rows: int = 0
    entries: list[Entry] = field(default_factory=list)
    corrected: int = 0  # stored answers that these have replaced
    dropped: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # rows, by reason

    @property
    def labels(self) -> list[Label]:
        return [
            Label(row, answer, labeler) for row, answer, labeler in self.entries if isinstance(answer, Pick)
        ]

    @property
    def rejections(self) -> list[Rejection]:
        return [answer for _, answer, _ in self.entries if isinstance(answer, Rejection)]

    @property
    def examples(self) -> list[Example]:
        return [answer for _, answer, _ in self.entries if isinstance(answer, Example)]

    def describe_dropped(self) -> list[str]:
        lines = []
        for reason, numbers in self.dropped.items():
            rows = sorted(set(numbers))
            more = f" and {len(rows) - ROWS_NAMED} more" * (len(rows) > ROWS_NAMED)
            named = ", ".join(map(str, rows[:ROWS_NAMED]))
            lines.append(f"{len(numbers)} dropped, {reason}: row{'s' * (len(rows) > 1)} {named}{more}")
        return lines


class _Number(int):
    """A vote that may count from 0 or from 1."""


class _Vote(NamedTuple):
    row: int
    ballot: Ballot
    choice: int
    labeler: str


def read_labels(path: Path, columns: Columns) -> Reading:
    """A row with several votes gives several labels. Any malformed row is an error."""
    reading, votes = Reading(), []
    ties = TIES | set(map(column_key, columns.ties))
    for row in read_rows(path, *header_names(columns)):
        reading.rows += 1
        try:
            ballot = _read_row(row, columns)
        except Dropped as reason:
            reading.dropped[str(reason)].append(row.number)
            continue
        if not isinstance(ballot, Ballot):
            reading.entries.append(Entry(row.number, ballot, columns.labeler))
            continue
        for value, labeler in ballot.votes or [Vote(None)]:
            choice = _choice(value, ballot, ties, row)
            if isinstance(choice, Dropped):
                reading.dropped[str(choice)].append(row.number)
            else:
                votes.append(
                    _Vote(row.number, ballot, choice, "/".join(filter(None, [columns.labeler, labeler])))
                )
    first = _counts_from(path, votes) if columns.counts_from is None else columns.counts_from
    for vote in votes:
        try:
            reading.entries.append(Entry(vote.row, _pick(path, vote, first, columns.worst), vote.labeler))
        except Dropped as reason:
            reading.dropped[str(reason)].append(vote.row)
    if not reading.entries:
        raise PreftuneError("; ".join([f"{path} has no usable labels", *reading.describe_dropped()]))
    return reading


def _read_row(row: Row, columns: Columns) -> Ballot | Rejection | Example:
    for condition in columns.where:
        name, _, wanted = condition.partition("=")
        if str(row.value(name)) != wanted:
            raise Dropped(f"not {condition}")
    try:
        ballot = reader_for(row, columns)(row, columns)
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # nested fields of the wrong shape
        raise PreftuneError(
            f"{row.place} is malformed: {type(error).__name__}: {first_line(error)}"
        ) from None
    if isinstance(ballot, Example):
        return ballot
    if len(ballot.candidates) > MAX_CANDIDATES:
        raise PreftuneError(f"{row.place} has more than the limit of {MAX_CANDIDATES} candidates")
    if not all(text is None or isinstance(text, str) for text in ballot.candidates):
        raise Dropped("a candidate is not text")
    return ballot


def _choice(value: Any, ballot: Ballot, ties: set[str], row: Row) -> int | Dropped:
    """A vote may be a number, a candidate's column, the letter of its place, or its text."""
    if isinstance(value, Index | Dropped):
        return value
    key = column_key("" if value is None else str(value))
    if key in ties:
        return Dropped(TIE)
    if number := WHOLE_NUMBER.fullmatch(str(value).strip()):
        return _Number(number[1])
    for names in (list(map(_bare, ballot.names)), list(ascii_lowercase[: len(ballot.candidates)])):
        if _bare(key) in names:
            return Index(names.index(_bare(key)))
    if key and value in ballot.candidates:
        return Index(ballot.candidates.index(value))
    if key in BLANKS:
        return Dropped("no pick")
    raise PreftuneError(
        f"{row.place}: the pick {str(value)[:40]!r} names no candidate. If it means a tie, say so with --tie"
    )


def _bare(name: str) -> str:
    return name.replace("_", "")


def _counts_from(path: Path, votes: list[_Vote]) -> int:
    # A row with no candidates, such as a spreadsheet's total, is no evidence.
    numbered = [vote for vote in votes if isinstance(vote.choice, _Number) and any(vote.ballot.candidates)]
    zero = next((vote.row for vote in numbered if vote.choice == 0), None)
    last = next((vote.row for vote in numbered if vote.choice == len(vote.ballot.candidates)), None)
    if zero and last:
        raise PreftuneError(
            f"{path}: the pick counts from 0 in row {zero} and from 1 in row {last}. "
            "If 0 means a tie, add --counts-from 1 --tie 0"
        )
    if numbered and not (zero or last):
        raise PreftuneError(
            f"{path}: it is unclear whether the pick counts from 0 or 1: "
            "add --counts-from 0 or --counts-from 1"
        )
    return 1 if last else 0


def _pick(path: Path, vote: _Vote, first: int, is_worst: bool) -> Pick:
    cells = vote.ballot.candidates
    if not any(cells):
        raise Dropped("fewer than 2 candidates")
    first *= isinstance(vote.choice, _Number)
    place = vote.choice - first
    if place not in range(len(cells)):
        span = f"{first} to {len(cells) - 1 + first}"
        raise PreftuneError(f"{path} row {vote.row}: the pick must be from {span}, not {vote.choice}")
    if cells[place] is None:
        raise Dropped("the picked candidate is empty")
    filled = [index for index, text in enumerate(cells) if text is not None]
    texts, best = [text for text in cells if text is not None], filled.index(place)
    if len(texts) < 2:
        raise Dropped("fewer than 2 candidates")
    if len(set(texts)) < 2:
        raise Dropped("the candidates are identical")
    if is_worst and len(texts) > 2:
        raise PreftuneError(f"{path} row {vote.row}: --worst needs exactly 2 candidates")
    best = 1 - best if is_worst else best
    if vote.ballot.written and best != len(texts) - 1:
        raise PreftuneError(
            f"{path} row {vote.row}: 'written' is true, so the pick must be the last candidate"
        )
    cut = [filled.index(index) for index in vote.ballot.cut if index in filled]
    return Pick(vote.ballot.prompt, texts, best, written=vote.ballot.written, cut=cut or ())
