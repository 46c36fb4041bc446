"""Messages and progress bars. They go to standard error, and text is never read as markup."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from preftune.results import Step

LOG_LINES = 10  # how often a bar reports when the output is not a terminal
PACE_SECONDS = 900  # that the time left is estimated from: one step of a large model can take minutes
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_listener: ContextVar[Callable[[Step], None]] = ContextVar("listener", default=lambda step: None)


def printable(text: str) -> str:
    """A model's or a labeler's text must not steer the terminal."""
    return CONTROL_CHARACTERS.sub("\ufffd", text)


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")


@contextmanager
def listening(listener: Callable[[Step], None]) -> Iterator[None]:
    """It hears of each move of this thread's bars."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `show(done, note="")`."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=PACE_SECONDS,
    ) as bar:
        bar.add_task(title, total=total, completed=done, note="")
        (task,) = bar.tasks

        def tell(done: int) -> None:
            _listener.get()(Step(title=title, done=done, total=total, seconds_left=task.time_remaining))

        def show(done: int, note: str = "") -> None:
            is_due = done * LOG_LINES // total > task.completed * LOG_LINES // total
            bar.update(task.id, completed=done, note=note)
            tell(done)
            if is_due and not console.is_terminal:
                left = f"{timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
                say("  ".join(filter(None, [f"{title} {done}/{total}", note, left])))

        tell(done)
        yield show
