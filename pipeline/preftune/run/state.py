"""What state.json holds: each stage's record of what it was made from, and of the files that it wrote."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from preftune.digest import digest
from preftune.results import Headline, Result, RewardResult, Split, TuningResult, WarmStartResult
from preftune.run.paths import relocated

FORMAT = 2
Inputs = dict[str, Any]  # a value, or a digest of content, for each of a stage's `Needs`
Files = dict[str, str]  # digests, by path within the run


class Saved(Result):
    """Settings, and where the run lay when they were saved."""

    settings: dict[str, Any]
    home: str

    def at(self, folder: Path) -> dict[str, Any]:
        return relocated(self.settings, Path(self.home), folder.resolve())


class SplitDigests(Result):
    train: str
    validation: str
    held_out: str
    references: str
    wanted: int
    chat: bool

    @classmethod
    def of(cls, split: Split) -> Self:
        parts = {
            name: digest(getattr(split, name)) for name in ("train", "validation", "held_out", "references")
        }
        return cls(**parts, wanted=split.wanted, chat=split.chat)


class Basis(Result):
    """The picks that a reward model learns from."""

    keys: str = ""  # of each pick, sorted and joined by spaces
    batches: list[tuple[str, int]] = Field(
        default_factory=list
    )  # a model labeler's: each round's pool, and how many it gave
    own: int = 0  # how many were not imported


class Course(Result):
    """How some weights were tuned, and how far."""

    inputs: Inputs
    basis: Basis
    reward: RewardResult | None
    follows: int | None  # the version that it went on from
    end: int  # the iteration that it has reached
    extra: int  # of those iterations, the ones added for late picks
    budget: int  # the iterations that the settings asked for


class Record[R](Result):
    inputs: Inputs
    files: Files
    result: R


class WarmRecord(Record[WarmStartResult]):
    taught: str = ""  # the keys of the replies that it took from answers and files, joined by spaces
    milestone: int = 0  # the count of answers that it was made for


class RewardRecord(Record[RewardResult]):
    basis: Basis


class TuningRecord(Result):
    course: Course
    files: Files
    result: TuningResult
    version: int
    weights: str  # a digest of what was trained
    closed: str = ""  # `finish` ends tuning for as long as the budgets and picks have this digest


class Records(Result):
    prompts: Record[SplitDigests] | None = None
    warm_start: WarmRecord | None = None
    reward: RewardRecord | None = None
    ppo: TuningRecord | None = None
    eval: Record[Headline] | None = None

    def files(self) -> Files:
        """A later stage's file takes the place of an earlier one's."""
        return {name: value for _, record in self if record for name, value in record.files.items()}


class Checkpoint(Result):
    """Describes checkpoint.pt."""

    name: str  # which the file holds too
    course: Course
    saved: Saved
    is_kept: bool = False  # whether a version has these weights


class State(Result):
    preftune_format: int = FORMAT
    home: str = ""  # where the run lay when config.toml was written
    source: str = ""  # the recipe or file that it was made from
    given: dict[str, Any] = Field(default_factory=dict)  # and what that said
    records: Records = Records()
    checkpoint: Checkpoint | None = None
    last_version: int = 0
    seen: dict[str, tuple[str, str]] = Field(
        default_factory=dict
    )  # for a key that names files: its value, and their last digest
    left: dict[str, tuple[str, str]] = Field(
        default_factory=dict
    )  # for a callable: its saved name, and its digest after the run

    def with_records(self, **records: object) -> Self:
        return self.but(records=self.records.but(**records))
