"""Picks out to a file: as they were made, or as chosen and rejected pairs."""

import csv
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from preftune.data.conversations import as_messages, unpack
from preftune.errors import PreftuneError
from preftune.labels.formats.spreadsheet import FORMAT, FORMAT_COLUMN, guard
from preftune.labels.store import Pick

Rows = list[dict[str, Any]]


def write_picks(picks: Sequence[Pick], path: Path, kind: str, pairs: bool = False, chat: bool = False) -> int:
    """`kind` is a suffix. Returns the count of rows. With `chat`, pairs are conversational, for TRL."""
    writers: dict[str, Callable[[Rows, Path], None]] = {".jsonl": _jsonl, ".parquet": _parquet, ".csv": _csv}
    if kind not in writers:
        raise PreftuneError(f"cannot export: the file's name must end in {', '.join(writers)}")
    rows = _pairs(picks) if pairs else _whole(picks)
    if kind != ".csv" and ((pairs and chat) or any(unpack(pick.prompt) for pick in picks)):
        for row in rows:  # all of them, since a column has one type
            row["prompt"] = as_messages(row["prompt"]) if pairs else _exact_messages(row["prompt"])
            row |= {
                key: [{"role": "assistant", "content": row[key]}] for key in ("chosen", "rejected") if pairs
            }
    writers[kind](rows, path)
    return len(rows)


def _exact_messages(prompt: str) -> list[dict[str, str]]:
    return unpack(prompt) or [{"role": "user", "content": prompt}]


def _whole(picks: Sequence[Pick]) -> Rows:
    return [{"prompt": p, "candidates": c, "best": b} for p, c, b, *_ in picks]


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
    header = ["prompt", *([*names, "best"] if names or not rows else ["chosen", "rejected"]), FORMAT_COLUMN]
    # The byte-order mark makes Excel read UTF-8. Quotes keep a cell whole under any separator.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, header, extrasaction="ignore", quoting=csv.QUOTE_ALL)
        writer.writeheader()
        for row in rows:
            cells = row | dict(zip(names, row.get("candidates", ()), strict=False)) | {FORMAT_COLUMN: FORMAT}
            writer.writerow(
                {key: guard(cell) if isinstance(cell, str) else cell for key, cell in cells.items()}
            )
