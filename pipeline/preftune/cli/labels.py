"""`preftune import` and `preftune export`."""

from pathlib import Path
from typing import Annotated

import typer

from preftune.cli.options import Folder, say_next
from preftune.console import printable, say, warn
from preftune.labels.formats.ballot import Columns
lazy from preftune.run.opening import Run
lazy from preftune.runner.picks import export_picks, export_questions, import_picks

app = typer.Typer()
Names = list[str] | None


@app.command("import")
def import_file(
    folder: Folder,
    file: Annotated[Path, typer.Argument(help="JSONL, JSON, Parquet, CSV or TSV. The format is recognised.")],
    prompt: Annotated[Names, typer.Option(metavar="COLUMN", help="The prompt. Several are joined.")] = None,
    candidate: Annotated[Names, typer.Option(metavar="COLUMN", help="Once for each candidate.")] = None,
    best: Annotated[Names, typer.Option(metavar="COLUMN", help="The pick. Several give a vote each.")] = None,
    reply: Annotated[str, typer.Option(metavar="COLUMN", help="In a file of examples, the reply.")] = "",
    counts_from: Annotated[
        int | None, typer.Option(min=0, max=1, help="The first candidate's number.")
    ] = None,
    tie: Annotated[Names, typer.Option(metavar="VALUE", help="A pick that means a tie.")] = None,
    where: Annotated[Names, typer.Option(metavar="COLUMN=VALUE", help="Read only such rows.")] = None,
    worst: Annotated[bool, typer.Option("--worst", help="The pick names the worse of two.")] = False,
    labeler: Annotated[str, typer.Option(metavar="NAME", help="Who made the picks.")] = "",
    replace: Annotated[bool, typer.Option("--replace", help="The file corrects earlier answers.")] = False,
) -> None:
    """Add picks or example replies from a file: all of them or none, and none twice."""
    run = Run(folder)
    columns = Columns(
        prompt or (), candidate or (), best or (), counts_from, tie or (), where or (), worst, labeler, reply
    )
    reading = import_picks(run, file, columns, replace)
    dropped = sum(map(len, reading.dropped.values()))
    kept = _describe(len(reading.labels), len(reading.rejections), len(reading.examples))
    print(f"Read {reading.rows} rows: kept {kept}, dropped {dropped}")
    print(*(f"  {printable(line)}\n" for line in reading.describe_dropped()), sep="", end="")
    if reading.corrected:
        print(f"  {reading.corrected} of those kept replace earlier answers to the same questions")
    say_next(run)


@app.command()
def export(
    folder: Folder,
    file: Annotated[Path, typer.Argument(help="A .jsonl, .parquet or .csv file.")],
    pairs: Annotated[bool, typer.Option("--pairs", help="Chosen and rejected pairs, for TRL.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Also the answers that are not in use.")] = False,
    questions: Annotated[bool, typer.Option("--questions", help="The unanswered questions instead.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is no export.")] = False,
) -> None:
    """Write the picks, all-bad answers and examples that are in use to a file."""
    if questions:
        say(f"Wrote {export_questions(Run(folder), file, force)} unanswered questions to {file}")
        return
    done = export_picks(Run(folder), file, pairs, everything, force)
    others = done.rejections, done.examples
    say(f"Wrote {f'{done.rows} pairs' if pairs else _describe(done.rows - sum(others), *others)} to {file}")
    if pairs and any(others):
        warn(f"{_describe(0, *others)} gave no pair: export without --pairs to keep them")
    if done.unused:
        warn(
            f"{done.unused} more answers are stored but flagged, left out or made for other settings: "
            "add --all"
        )
    if done.choiceless:
        warn(f"{done.choiceless} picks gave no pair, since their candidates are identical")


def _describe(picks: int, rejections: int, examples: int) -> str:
    counts = {"pick": picks, "all-bad answer": rejections, "example": examples}
    *first, last = [f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n] or ["0 picks"]
    return f"{', '.join(first)} and {last}" if first else last
