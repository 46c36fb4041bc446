"""What each stage depends on. A stage is out of date when one of these differs from its record."""

from enum import StrEnum
from typing import Literal, NamedTuple

from preftune.config import Config
from preftune.run.recipes import DEFAULTS

Stage = Literal["prompts", "warm_start", "sample", "label", "reward", "ppo", "eval"]


class Upstream(StrEnum):
    """Results that stages build on, by the names that users see."""

    IMPORTED_PROMPTS = "the imported prompts"
    HELD_OUT_COUNT = "eval.prompts"  # the most that was ever asked for: fewer need no new split
    TRAINING_PROMPTS = "the training prompts"
    VALIDATION_PROMPTS = "the validation prompts"
    HELD_OUT_PROMPTS = "the held-out prompts"
    REFERENCES = "the reference replies"
    TAUGHT = "the replies to imitate"
    UNTUNED = "the untuned model"  # ρ
    SAMPLED = "the model that is sampled"
    QUESTIONS = "the questions"
    LABELER = "the labeler"
    PICKS = "the picks"
    OTHER_ANSWERS = 'the example replies or the answers of "all bad"'
    TUNED = "the tuned model"
    COMPARISONS = "the blind comparisons"


class Needs(NamedTuple):
    settings: tuple[str, ...]
    results: tuple[Upstream, ...]


# These change how the work is done, or who is asked next, and never a result that exists.
OPERATIONAL = {
    *("device", "sampling.batch", "ppo.checkpoint_seconds", "ppo.trackers"),
    *("labels.overlap", "labels.overlap_share", "labels.known_answers", "labels.known_share"),
    "warm_start.after",
    *(key for key in DEFAULTS if key.startswith(("app.", "memory."))),
}
# These say how far to go, and which picks count. Raising a budget goes on from where the run stands.
BUDGETS = {"labels.total", "ppo.episodes", "labeler.instruction", "labels.mix_instructions"}


def _keys(*names: str) -> tuple[str, ...]:
    """A section's name stands for its keys."""
    skipped = OPERATIONAL | BUDGETS
    return tuple(key for key in DEFAULTS if {key, key.partition(".")[0]} & {*names} and key not in skipped)


CHAT_KEYS = ("sampling.template", "prompts.system")
NEEDS: dict[Stage, Needs] = {
    "prompts": Needs(
        _keys("prompts", "model", "sampling.max_tokens", "sampling.template"),
        (Upstream.IMPORTED_PROMPTS, Upstream.HELD_OUT_COUNT),
    ),
    "warm_start": Needs(
        _keys(
            "warm_start",
            "lora.rank",
            "lora.alpha",
            "lora.warm_lr",
            "model",
            "seed",
            "precision",
            "sampling.max_tokens",
            *CHAT_KEYS,
        ),
        (Upstream.TRAINING_PROMPTS, Upstream.REFERENCES, Upstream.TAUGHT),
    ),
    "sample": Needs(
        _keys("sampling", "seed", *CHAT_KEYS), (Upstream.UNTUNED, Upstream.TRAINING_PROMPTS, Upstream.SAMPLED)
    ),
    "label": Needs((), (Upstream.QUESTIONS, Upstream.LABELER)),
    "reward": Needs(
        _keys("reward", "sampling", "seed", "precision", *CHAT_KEYS),
        (
            *(Upstream.UNTUNED, Upstream.PICKS, Upstream.OTHER_ANSWERS),
            *(Upstream.TRAINING_PROMPTS, Upstream.VALIDATION_PROMPTS, Upstream.HELD_OUT_PROMPTS),
        ),
    ),
    # While these stay, tuning goes on. More picks add a round, and `Plan.obstacles` sees to fewer.
    "ppo": Needs(
        _keys(
            "ppo",
            "lora",
            "reward",
            "sampling",
            "seed",
            "precision",
            "labels.rounds",
            "labels.initial",
            *CHAT_KEYS,
        ),
        (Upstream.UNTUNED, Upstream.TRAINING_PROMPTS, Upstream.VALIDATION_PROMPTS, Upstream.LABELER),
    ),
    "eval": Needs(
        _keys("eval"),
        (
            Upstream.TUNED,
            Upstream.HELD_OUT_PROMPTS,
            Upstream.REFERENCES,
            Upstream.LABELER,
            Upstream.COMPARISONS,
        ),
    ),
}
LABELER_KEYS = _keys("labeler")


def idle_keys(config: Config) -> set[str]:
    """Keys that have no effect beside the others' values."""
    reward, ppo, by_people = config.reward, config.ppo, config.labeler.kind == "human"
    is_read = {
        ("prompts.split", "prompts.subset"): config.prompts.source.startswith("hub:"),
        ("prompts.min_tokens",): config.prompts.mode == "passages",
        ("sampling.cut_after", "ppo.incomplete_score"): config.sampling.cut_at,
        ("labels.rounds",): reward.is_learned,
        ("labels.initial",): reward.is_learned and config.labels.rounds > 1,
        ("reward.max_tokens",): reward.is_learned,
        ("reward.encoder", "reward.depth"): reward.kind in ("auto", "head"),
        ("reward.relevance",): reward.is_learned,
        ("reward.lr", "reward.batch", "reward.epochs"): reward.kind in ("auto", "full"),
        ("reward.trunk_from",): reward.kind == "auto",
        ("ppo.kl_control", "ppo.kl_target", "ppo.kl_gain"): ppo.adaptive_beta,
        ("ppo.lr", "warm_start.lr"): not config.lora.rank,
        ("lora.alpha", "lora.lr"): config.lora.rank,
        ("lora.warm_lr",): config.lora.rank and config.warm_start.epochs,
        ("eval.comparisons",): by_people,
    }
    for name, scoring in (("labeler", config.labeler), ("reward", reward)):
        is_read[(f"{name}.function",)] = scoring.kind == "function"
        is_read[f"{name}.classifier", f"{name}.label", f"{name}.with_prompt"] = scoring.kind == "classifier"
    return {key for keys, matters in is_read.items() if not matters for key in keys}
