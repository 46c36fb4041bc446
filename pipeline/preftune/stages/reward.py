"""Reward: fit r(x, y) to the answers, and normalise it on samples from ρ."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from preftune.compute.device import placement
from preftune.compute.memory import fit_for_training
from preftune.compute.ranks import Shared
from preftune.compute.seeding import seeded
from preftune.config import Config
from preftune.console import progress, say, warn
from preftune.digest import derive_seed
from preftune.labels.store import Example, Pick, Rejection
from preftune.lm.base import Source
from preftune.lm.sampling import Sampler
from preftune.report.summary import describe_reward
from preftune.results import RewardResult, Sources, Validation
from preftune.reward import lessons, training
from preftune.reward.model import RewardModel
from preftune.reward.normalising import reference_samples

CONTRASTED_EXAMPLES = 256  # their rivals have to be sampled


class Job(NamedTuple):
    config: Config
    untuned: Source  # which has not learned the answers by heart: the head reads its states
    reference: Source
    prompts: list[str]
    picks: list[Pick]
    rejections: list[Rejection]
    examples: list[Example]

    @property
    def accepted(self) -> list[Example]:
        winners = [Example(pick.prompt, pick.candidates[pick.best]) for pick in self.picks]
        return list(dict.fromkeys(winners + self.examples[:CONTRASTED_EXAMPLES]))


def fit_reward(
    job: Job, sources: Sources, folder: Path, home: Path, may_go_on: Callable[[], None]
) -> RewardResult:
    """It is written to `folder`, which will move to `home`. `may_go_on` raises if the work is to stop."""
    if left_out := sources.own + sum(sources.imported.values()) - len(job.picks):
        say(f"Leaving out {left_out} picks: their prompts are kept for testing, or they offer no choice")
    with progress("Reward model, %", 100) as show:

        def advance(share: float) -> None:
            may_go_on()
            show(int(100 * share))

        model, validation = Shared(_fit, job, show=advance).local
    model.save(folder, home)
    (say if validation.beats_chance else warn)(describe_reward(validation))
    return RewardResult(**dict(validation), labels=len(job.picks), sources=sources)


def _rivals(job: Job, examples: list[Example]) -> list[list[str]]:
    """A reply of each model to each one's prompt. ρ may know the example by heart."""
    prompts, generator = [example.prompt for example in examples], seeded(job.config.seed, "rivals")
    sides = [
        Sampler.load(job.config, model).draw(prompts, 1, generator) for model in (job.untuned, job.reference)
    ]
    return [[reply.text for reply in first + second] for first, second in zip(*sides, strict=True)]


def _lessons(job: Job) -> list[lessons.Lesson]:
    seed, examples = derive_seed(job.config.seed, "contrasts"), job.examples[:CONTRASTED_EXAMPLES]
    return [
        *job.picks,
        *lessons.against_samples(examples, _rivals(job, examples) if examples else []),
        *lessons.against_rejected(job.accepted, job.rejections, seed),
        *(lessons.against_other_prompts(job.accepted, seed) if job.config.reward.relevance else []),
    ]


def _fit(job: Job, show: training.Show = lambda share: None) -> tuple[RewardModel, Validation]:
    config, settings, generator = job.config, job.config.reward, seeded(job.config.seed, "reward")
    samples = reference_samples(
        Sampler.load(config, job.reference), job.prompts, settings.norm_samples, config.seed
    )
    picks = _lessons(job)
    tunes_trunk = settings.tunes_trunk(len(job.picks))
    model = RewardModel.untrained(
        job.untuned.name,
        settings,
        placement(config),
        generator,
        tunes_trunk,
        config.chat,
        bool(config.lora.rank),
    )
    if job.accepted:
        model.learn_norms(job.accepted)
    if tunes_trunk:
        model.batch_tokens = fit_for_training(model.trunk, config.memory)
    if settings.kind == "full":
        training.normalise_head(model, samples)
        validation = training.fine_tune(model, picks, settings, generator, show)
    elif tunes_trunk:
        validation = training.fit_head_then_trunk(
            model,
            picks,
            training.frozen_questions(model, picks, lambda share: show(share / 4)),  # which it frees
            settings,
            generator,
            lambda share: show((1 + 3 * share) / 4),
        )
    else:
        validation = training.fit_head(model, picks, training.frozen_questions(model, picks, show), generator)
    training.normalise_head(model, samples)
    return model, validation
