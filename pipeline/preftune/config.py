"""The settings of a run. docs/config.md describes each key."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic import NonNegativeFloat as NonNegative
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Count

CANDIDATES = 4
CALLABLE = "callable-"  # a function that came as a Python object is saved as callable-DIGEST:NAME


class Chat(NamedTuple):
    """How a prompt becomes a model's input."""

    template: bool = True
    system: str = ""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


class Prompts(Section):
    source: str = ""
    column: str = "prompt"
    reference: str = ""
    split: str = "train"
    subset: str = ""
    mode: Literal["rows", "passages"] = "rows"
    min_tokens: Count = 32
    max_tokens: Count = 512
    keep: Literal["end", "start"] = "end"
    system: str = ""
    prefix: str = ""
    suffix: str = ""
    limit: Count = 20_000

    @model_validator(mode="after")
    def _lengths_fit(self) -> Self:
        if self.mode == "passages" and self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is above max_tokens")
        return self


class Sampling(Section):
    temperature: Positive = 0.7
    max_tokens: Count = 24
    cut_at: str = Field(default="", max_length=1)
    cut_after: int = Field(default=0, ge=0)
    template: bool = True
    batch: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _cut_is_reachable(self) -> Self:
        if self.cut_at and self.cut_after >= self.max_tokens:
            raise ValueError("cut_after must be below max_tokens, or no reply could be cut")
        return self


class Scoring(Section):
    """The keys that name a classifier or a function, as a labeler or as a reward."""

    kind: str
    classifier: str = ""
    label: str = ""
    with_prompt: bool = True
    function: str = ""

    @property
    def public_name(self) -> str:
        """Without the folders of a local path."""
        if self.kind == "human":
            return "people, in blind comparisons"
        return f"the {self.kind} {self.name}"

    @property
    def name(self) -> str:
        given = getattr(self, self.kind)
        if given.startswith(CALLABLE):
            return given.partition(":")[2]
        return PurePath(given).name if PurePath(given).is_absolute() else given

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.kind in ("classifier", "function") and not getattr(self, self.kind):
            raise ValueError(f"kind is {self.kind!r}, so the key {self.kind!r} must name one")
        return self


class Labeler(Scoring):
    kind: Literal["human", "classifier", "function"] = "human"
    instruction: str = "Pick the best continuation."

    @property
    def wording(self) -> str:
        """The instruction as it is stored with an answer."""
        return " ".join(self.instruction.split())


class Labels(Section):
    total: Count = 256
    rounds: Count = 1
    initial: int = Field(default=0, ge=0)
    overlap: int = Field(default=2, ge=2)
    overlap_share: float = Field(default=0.0, ge=0, le=1)
    mix_instructions: bool = False
    known_answers: str = ""
    known_share: float = Field(default=0.05, gt=0, le=0.5)

    @model_validator(mode="after")
    def _schedule_rises(self) -> Self:
        if self.initial > self.total:
            raise ValueError("initial is above total")
        return self


class App(Section):
    host: str = "127.0.0.1"
    port: int = Field(default=0, ge=0, le=65535)
    logins: str = ""
    owner: str = ""
    hold_minutes: Positive = 10


class Reward(Scoring):
    kind: Literal["auto", "head", "full", "classifier", "function"] = "auto"
    max_tokens: int = Field(default=1024, ge=2)
    norm_samples: int = Field(default=256, ge=2)
    encoder: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    relevance: bool = False
    depth: float = Field(default=0.83, gt=0, le=1)
    trunk_from: Count = 1000
    lr: NonNegative = 1e-4
    batch: Count = 8
    epochs: Count = 1

    @property
    def is_learned(self) -> bool:
        return self.kind in ("auto", "head", "full")

    def tunes_trunk(self, picks: int) -> bool:
        return self.kind == "full" or (self.kind == "auto" and picks >= self.trunk_from)

    @property
    def uses_encoder(self) -> bool:
        return self.kind in ("auto", "head") and bool(self.encoder)


class WarmStart(Section):
    epochs: int = Field(default=0, ge=0)
    examples: Count = 20_000
    picks: bool = False
    after: int = Field(default=0, ge=0)
    lr: Positive = 5e-5
    batch: Count = 8


class Lora(Section):
    rank: int = Field(default=0, ge=0)
    alpha: Count = 32
    lr: NonNegative = 5e-4
    warm_lr: Positive = 5e-4


class Memory(Section):
    """These trade time for memory in training, and leave its gradients as they are."""

    microbatch_tokens: int = Field(default=0, ge=0)
    gradient_checkpointing: bool = False
    gib: NonNegative = 0  # that a run must fit in; 0 is what this machine has


class PPO(Section):
    episodes: Count = 1024
    batch: Count = 32
    samples_per_prompt: int = Field(default=4, ge=1, le=16)
    epochs: Count = 1
    minibatches: Count = 1
    critic: Literal["shared", "separate"] = "shared"
    lr: NonNegative = 1e-4
    adam_eps: Positive = 1e-8
    beta: NonNegative = 0.15
    adaptive_beta: bool = True
    kl_control: Literal["fast", "paper"] = "fast"
    kl_target: Positive = 8.0
    kl_limit: Positive = 30.0
    kl_gain: float = Field(default=0.1, ge=0, le=2)
    gamma: float = Field(default=1.0, ge=0, le=1)
    lam: float = Field(default=1.0, ge=0, le=1)
    clip: Positive = 0.2
    value_clip: Positive = 0.2
    value_weight: NonNegative = 0.1
    max_grad_norm: Positive = 1.0
    whiten_rewards: bool = False
    incomplete_score: float = -1.0
    repetition_penalty: NonNegative = 4.0
    sameness_penalty: NonNegative = 0.0
    checkpoint_seconds: NonNegative = 60
    trackers: list[str] = []

    @property
    def iterations(self) -> int:
        return math.ceil(self.episodes / self.batch)

    @property
    def target(self) -> float | None:
        return self.kl_target if self.adaptive_beta else None

    @model_validator(mode="after")
    def _batch_is_whole(self) -> Self:
        if self.batch % self.samples_per_prompt:
            raise ValueError("batch must be a multiple of samples_per_prompt")
        if self.adaptive_beta and self.beta == 0:
            raise ValueError("an adaptive beta cannot start at 0: set adaptive_beta = false")
        return self


class Eval(Section):
    prompts: Count = 256
    samples: int = Field(default=2, ge=1, le=8)
    comparisons: Count = 64
    temperature: NonNegative = 0
    summaries: bool = False


class Config(Section):
    seed: int = Field(default=0, ge=0)
    model: str = Field(default="distilbert/distilgpt2", min_length=1)
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    prompts: Prompts = Prompts()
    sampling: Sampling = Sampling()
    warm_start: WarmStart = WarmStart()
    labeler: Labeler = Labeler()
    labels: Labels = Labels()
    app: App = App()
    reward: Reward = Reward()
    ppo: PPO = PPO()
    lora: Lora = Lora()
    eval: Eval = Eval()
    memory: Memory = Memory()

    @property
    def chat(self) -> Chat:
        return Chat(self.sampling.template, self.prompts.system.strip())

    @property
    def serving_temperature(self) -> float:
        """At which the tuned model is judged and exported."""
        return self.eval.temperature or self.sampling.temperature


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """With dotted keys, such as `ppo.lr`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
