"""What the app is told about the runs that it serves, and what it may ask of them."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from preftune.config import Config
from preftune.labels.desk import Desk, Showing
from preftune.labels.records import Question
from preftune.results import Phase, SamplePair, Status, Verdict, Version

Offer = Literal["go on", "change", "finish", "restore"]
DESERTED_SECONDS = 90  # a tab in the background may call only once a minute


class Now(NamedTuple):
    phase: Phase
    is_working: bool

    @property
    def uses_answers(self) -> bool:
        """Then a change to them would spoil the work in hand."""
        return self.is_working and self.phase.name in ("training", "comparing")


class Outcome(NamedTuple):
    version: int
    verdict: Verdict
    samples: list[SamplePair]
    problems: list[str]


class Preview(NamedTuple):
    questions: list[Question]
    training_prompts: int
    held_out: int
    seconds: float  # of the machine's work


class Overview(NamedTuple):
    versions: list[Version]
    status: Status | None = None  # None while the run is at work
    outcome: Outcome | None = None
    preview: Preview | None = None
    is_untouched: bool = False  # whether the app made it, and nobody has answered or tuned


class Attempt(NamedTuple):
    """One model's reply in the playground."""

    text: str
    reward: float | None


class Trial(NamedTuple):
    untuned: Attempt
    tuned: Attempt | None
    is_trimmed: bool


class Controls(Protocol):
    def is_busy(self) -> bool: ...
    def offers(self) -> set[Offer]: ...
    def go_on(self) -> None: ...
    def change(self, settings: Mapping[str, object]) -> None: ...
    def finish(self) -> None: ...
    def restore(self, number: int) -> None: ...


class Project(Protocol):
    id: str  # tells a page that its address now serves another run
    name: str
    folder: Path
    desk: Desk
    controls: Controls | None  # None while a program is in charge of the run

    @property
    def config(self) -> Config: ...
    def now(self) -> Now: ...
    def overview(self) -> Overview: ...
    def curves(self) -> str | None: ...
    def try_prompt(self, prompt: str) -> Trial: ...
    def is_trimmed(self, showing: Showing) -> bool: ...
    def export(self, path: Path, questions: bool) -> None: ...
    def take_in(self, path: Path) -> str: ...
    def follow_answers(self) -> None: ...


class Listed(NamedTuple):
    name: str
    phase: Phase | None


class Order(NamedTuple):
    """For a new run."""

    name: str
    kind: str
    model: str
    taste: str
    answers: int
    prompts: Path
    column: str


class Home(Protocol):
    @property
    def kinds(self) -> Sequence[str]: ...
    def runs(self) -> list[Listed]: ...
    def busy(self) -> str | None: ...
    def start(self, order: Order) -> None: ...


class Team(NamedTuple):
    logins: dict[str, str]  # empty when only this machine reaches the app, and whoever does is its owner
    owner: str | None
    sessions: Path


@dataclass
class Site:
    team: Team
    project: Callable[[str], Project | None]  # by the name in a page's address
    home: Home | None = None  # None when it serves a single run
    visited: float = -math.inf  # when a page last called, on the monotonic clock

    def is_watched(self) -> bool:
        return time.monotonic() - self.visited <= DESERTED_SECONDS
