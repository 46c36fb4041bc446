"""`preftune generate` and `preftune score`."""

import json
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

import typer

from preftune.cli.options import Folder
from preftune.config import Prompts
from preftune.console import printable
from preftune.data.conversations import unpack
from preftune.data.prompt_sources import read_texts
from preftune.data.tables import read_rows
from preftune.errors import PreftuneError
lazy from preftune.run.opening import Run
lazy from preftune.runner.trying import Bench

app = typer.Typer()
CHUNK = 128  # rows between two writes


@app.command()
def generate(
    folder: Folder,
    text: Annotated[str | None, typer.Argument(help="The prompt.")] = None,
    file: Annotated[Path | None, typer.Option(help="A file of prompts instead. Prints JSONL.")] = None,
    column: Annotated[str, typer.Option(help="The file's column of prompts.")] = "prompt",
    best_of: Annotated[int, typer.Option(min=1, max=1024, help="The best of this many, by reward.")] = 1,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, help="Makes the reply repeatable.")] = None,
) -> None:
    """Print the tuned model's reply to a prompt."""
    run = Run(folder)
    if (text is None) == (file is None):
        raise PreftuneError("give either a prompt or --file")
    prompts = (
        [text]
        if text is not None
        else [t for t, _ in read_texts(Prompts(source=str(file), column=column)) if t.strip()]
    )
    if not prompts:
        raise PreftuneError(f"{file} has no prompts")
    bench = Bench(run, seed)
    for chunk in batched(prompts, CHUNK, strict=False):
        for prompt, reply in zip(chunk, bench.generate(chunk, best_of), strict=True):
            print(_row(prompt, reply=reply) if file else printable(reply))


@app.command()
def score(
    folder: Folder,
    prompt: Annotated[str | None, typer.Argument()] = None,
    text: Annotated[str | None, typer.Argument(help="The reply. Mind its leading space.")] = None,
    file: Annotated[
        Path | None, typer.Option(help="A table of `prompt` and `reply` instead. Prints JSONL.")
    ] = None,
) -> None:
    """Print a reply's reward."""
    run = Run(folder)
    if file and prompt is None:
        pairs = [(row.prompt("prompt"), "".join(row.texts("reply"))) for row in read_rows(file, "prompt")]
    elif not file and prompt is not None and text is not None:
        pairs = [(prompt, text)]
    else:
        raise PreftuneError("give either a prompt and a reply, or --file")
    if not pairs:
        raise PreftuneError(f"{file} has no rows")
    bench = Bench(run)
    for chunk in batched(pairs, CHUNK, strict=False):
        scores = bench.scores([prompt for prompt, _ in chunk], [[reply] for _, reply in chunk])
        for (prompt, reply), (value,) in zip(chunk, scores, strict=True):
            print(_row(prompt, reply=reply, score=value) if file else f"{value:.4f}")


def _row(prompt: str, **cells: Any) -> str:
    """In ASCII, so that no character can steer the terminal."""
    return json.dumps({"prompt": unpack(prompt) or prompt} | cells)
