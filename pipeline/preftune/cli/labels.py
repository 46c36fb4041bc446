"""`preftune import` and `preftune export`."""

from pathlib import Path
from typing import Annotated

import typer

from preftune.cli.options import Folder
from preftune.console import printable, say
from preftune.labels.export import export_picks
from preftune.labels.formats.ballot import Columns
from preftune.labels.importing import import_labels
from preftune.report.summary import describe_status
from preftune.run.folder import Run
from preftune.run.plan import Plan

Names = list[str] | None


def import_file(
    folder: Folder,
    file: Annotated[Path, typer.Argument(help="JSONL, JSON, Parquet, CSV or TSV. The format is recognised.")],
    prompt: Annotated[Names, typer.Option(metavar="COLUMN", help="The prompt. Several are joined.")] = None,
    candidate: Annotated[Names, typer.Option(metavar="COLUMN", help="Once for each candidate.")] = None,
    best: Annotated[Names, typer.Option(metavar="COLUMN", help="The pick. Several give a vote each.")] = None,
    counts_from: Annotated[
        int | None, typer.Option(min=0, max=1, help="The first candidate's number.")
    ] = None,
    tie: Annotated[Names, typer.Option(metavar="VALUE", help="A pick that means a tie.")] = None,
    where: Annotated[Names, typer.Option(metavar="COLUMN=VALUE", help="Read only such rows.")] = None,
    worst: Annotated[bool, typer.Option("--worst", help="The pick names the worse of two.")] = False,
    labeler: Annotated[str, typer.Option(metavar="NAME", help="Who made the picks.")] = "",
) -> None:
    """Add picks from a file: all of them or none, and none twice."""
    plan = Plan(Run(folder))
    columns = Columns(
        prompt or (), candidate or (), best or (), counts_from, tie or (), where or (), worst, labeler
    )
    reading = import_labels(plan.run.store, file, columns, plan.pool())
    dropped = sum(map(len, reading.dropped.values()))
    print(f"Read {reading.rows} rows: kept {len(reading.labels)} picks, dropped {dropped}")
    print(*(f"  {printable(line)}\n" for line in reading.describe_dropped()), sep="", end="")
    say(describe_status(plan.status())[-1])


def export(
    folder: Folder,
    file: Annotated[Path, typer.Argument(help="A .jsonl, .parquet or .csv file.")],
    pairs: Annotated[bool, typer.Option("--pairs", help="Chosen and rejected pairs, for TRL.")] = False,
) -> None:
    """Write the usable picks to a file."""
    run = Run(folder)
    count = export_picks(Plan(run).picks(), file, pairs, run.record("prompts").get("chat", False))
    say(f"Wrote {count} {'pairs' if pairs else 'picks'} to {file}")
