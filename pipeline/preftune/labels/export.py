"""Answers out to a file: as they were made, or as chosen and rejected pairs."""

import csv
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from preftune.data.conversations import as_messages, unpack
from preftune.errors import PreftuneError
from preftune.labels.formats.spreadsheet import (
    FORMAT_COLUMN,
    FORMAT_WITH_EXTRAS,
    PLAIN_FORMAT,
    guard,
    transcript,
)
from preftune.labels.records import Answer, Pick, Question, Rejection

Rows = list[dict[str, Any]]
# Columns that a file has only if some row needs them, and what the other rows then hold.
EXTRAS: dict[str, Any] = {"written": False, "cut": [], "all_bad": False, "reply": None}


def write_picks(
    answers: Sequence[Answer | Question], path: Path, kind: str, pairs: bool = False, chat: bool = False
) -> int:
    """`kind` is a suffix. Returns the count of rows. With `chat`, pairs are conversational, for TRL."""
    writers: dict[str, Callable[[Rows, Path], None]] = {".jsonl": _jsonl, ".parquet": _parquet, ".csv": _csv}
    if kind not in writers:
        raise PreftuneError(f"cannot export: the file's name must end in {', '.join(writers)}")
    rows = _pairs([answer for answer in answers if isinstance(answer, Pick)]) if pairs else _whole(answers)
    if kind != ".csv" and ((pairs and chat) or any(unpack(row["prompt"]) for row in rows)):
        for row in rows:  # all of them, since a column has one type
            row["prompt"] = as_messages(row["prompt"]) if pairs else _exact_messages(row["prompt"])
            row |= {
                key: [{"role": "assistant", "content": row[key]}] for key in ("chosen", "rejected") if pairs
            }
    writers[kind](rows, path)
    return len(rows)


def _exact_messages(prompt: str) -> list[dict[str, str]]:
    return unpack(prompt) or [{"role": "user", "content": prompt}]


def _whole(answers: Sequence[Answer | Question]) -> Rows:
    rows = list(map(_row, answers))
    blank: dict[str, Any] = {"prompt": "", "candidates": [], "best": None}
    blank |= {name: value for name, value in EXTRAS.items() if any(row.get(name) for row in rows)}
    return [{name: row.get(name, value) for name, value in blank.items()} for row in rows]


def _row(answer: Answer | Question) -> dict[str, Any]:
    return answer._asdict() | {"all_bad": isinstance(answer, Rejection)}


def _pairs(picks: Sequence[Pick]) -> Rows:
    return [
        {"prompt": prompt, "chosen": candidates[best], "rejected": other}
        for prompt, candidates, best, *_ in picks
        for other in dict.fromkeys(candidates)
        if other != candidates[best]
    ]


def _jsonl(rows: Rows, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _parquet(rows: Rows, path: Path) -> None:
    import pyarrow  # slow to import, and only this format needs it
    from pyarrow import parquet

    parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def _csv(rows: Rows, path: Path) -> None:
    width = max((len(row.get("candidates", ())) for row in rows), default=0)
    names = [f"candidate_{index}" for index in range(width)]
    first = rows[0] if rows else {}
    extras = [name for name in EXTRAS if name in first]
    for row in rows:
        if text := (turns := unpack(row["prompt"])) and transcript(turns):
            row |= {"prompt": text, "conversation": True}
    extras += ["conversation"] * any("conversation" in row for row in rows)
    header = [
        "prompt",
        *(["chosen", "rejected"] if "chosen" in first else [*names, "best"]),
        *extras,
        FORMAT_COLUMN,
    ]
    # The byte-order mark makes Excel read UTF-8. Quotes keep a cell whole under any separator.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, header, quoting=csv.QUOTE_ALL)
        writer.writeheader()
        for row in rows:
            cells = row | dict(zip(names, row.get("candidates", ()), strict=False))
            cells[FORMAT_COLUMN] = FORMAT_WITH_EXTRAS if extras else PLAIN_FORMAT
            writer.writerow({name: _cell(cells.get(name)) for name in header})


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return "true" if value else ""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return guard(value) if isinstance(value, str) else value
