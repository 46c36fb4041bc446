"""What the stages give back. A run stores these, and the API returns them."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict


class Result(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Split(Result):
    """The prompts as the model gets them. No text is on two sides."""

    train: list[str]
    validation: list[str]  # for checks during training
    held_out: list[str]  # for the final evaluation
    references: dict[str, list[str]]  # known good replies, where the source has them
    keys: dict[str, str] = {}  # of each prompt's own text, before it was trimmed and framed
    cuts: tuple[str, str] | None = None  # keys up to the first are held out, and from the second validate
    wanted: int = 0  # how many were to be held out
    chat: bool = False  # whether the model reads them through a chat template


class WarmStartResult(Result):
    examples: int
    loss: float
    taught: int = 0  # of those, the replies that came from answers and example files


class Validation(Result):
    """How good a reward model is, on prompts that it was not fitted to."""

    accuracy: float
    accuracy_ci: tuple[float, float]
    chance: float
    loss: float
    picks: int
    beats_chance: bool
    curve: list[tuple[int, float]]  # accuracy, by the number of picks trained on
    is_still_learning: bool  # the curve's last step clearly lowered the loss
    length_share: float  # of the scores' variance within questions, that a line on length explains
    longest_wins: float
    trunk_is_tuned: bool = False


class Sources(Result):
    """Who or what made the picks. People are counted, not named."""

    imported: dict[str, int]  # by file
    own: int
    people: int
    model: str | None
    written: int = 0  # of all the picks, those whose winner a labeler wrote
    all_bad: int = 0
    examples: int = 0


class RewardResult(Validation):
    labels: int
    sources: Sources


class TuningResult(Result):
    episodes: int  # that the exported weights have learned from
    problems: list[str]


class Comparison(Result):
    """One model against another, on held-out prompts."""

    win_rate: float  # how often one of its replies beats one of the other's; a tie is half a win
    win_rate_ci: tuple[float, float]
    judge: str
    judged: int
    all_bad: int = 0  # of those, the ones in which a person found both replies bad. They count as ties


class Headline(Comparison):
    """The tuned model against the untuned one."""

    kl: float  # from ρ
    prompts: int
    best_of_four: bool = False  # a run of format 1, whose people picked among two replies of each

    @property
    def is_unchanged(self) -> bool:
        """Tuning went back to the untuned model, so there was nothing to compare."""
        return not self.judged


class TextFigures(Result):
    words: float
    repetition: float
    diversity: float
    commonest: float
    complete: float


class SamplePair(Result):
    prompt: str
    reference: str
    policy: str


class Summaries(Result):
    """ROUGE and copying, by name."""

    reference: dict[str, float]
    policy: dict[str, float]
    first_sentences: dict[str, float]
    win_rate_against_first_sentences: float | None = None


class Evaluation(Headline):
    """What eval.json holds."""

    policy: TextFigures
    reference: TextFigures
    samples: list[SamplePair]
    summaries: Summaries | None = None


class Verdict(Result):
    """Whether it worked, how sure that is, and the next step that the evidence asks for."""

    outcome: str
    certainty: str
    next_step: str


class Background(Result):
    """How a tuned model came about, for its card and its report."""

    chat: bool
    warm_start: WarmStartResult | None
    reward: RewardResult | None


PhaseName = Literal["collecting", "training", "comparing", "finished", "halted", "failed"]


class Step(Result):
    """How far the work in hand has come."""

    title: str
    done: int
    total: int
    seconds_left: float | None


class Phase(Result):
    name: PhaseName
    stage: str | None = None  # the one at work, or else the next
    reason: str = ""  # of a halt or a failure
    round: int = 1
    rounds: int = 1
    step: Step | None = None


class Status(Result):
    phase: Phase
    stages: dict[str, Literal["done", "to do", "not needed"]]
    reasons: dict[str, str]  # why each stage that is to do will run
    labels: int
    labels_imported: int
    labels_total: int
    labeler: str
    other_instructions: int  # people's picks that were made under another instruction
    mixes_instructions: bool
    rounds_done: int
    rounds: int
    version: int | None  # the one in policy/
    halted: str | None
    problems: list[str]
    reward: RewardResult | None
    eval: Headline | None
    next: str | None  # a command


class Cost(Result):
    seconds: float
    memory: int  # the peak, in bytes
    disk: int  # that it adds, in bytes


class Estimate(Result):
    """What the rest of a run will take on this machine."""

    stages: dict[str, Cost]
    answers: int  # that people have yet to give. Their time is not counted
    device: str  # whose memory is meant
    memory: int  # that it has
    disk: int  # that is free

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.stages.values())


class Version(Result):
    """A tuned model that the run has made."""

    number: int
    is_current: bool
    made: str  # in ISO 8601
    settings: dict[str, object]
    labels: int
    tuning: TuningResult
    eval: Headline | None
    size: int  # the bytes that pruning it alone would free
