"""Reward: fit r(x, y) to the picks, and normalise it on samples from ρ."""

from collections.abc import Callable
from pathlib import Path

from preftune.compute.device import placement
from preftune.compute.memory import fit_for_training
from preftune.compute.ranks import Shared
from preftune.compute.seeding import seeded
from preftune.config import Config
from preftune.console import progress, say, warn
from preftune.data.splitting import set_aside_keys, text_key
from preftune.labels.store import Pick
from preftune.lm.fitting import Fitter
from preftune.lm.sampling import Sampler
from preftune.report.summary import describe_reward
from preftune.results import RewardResult, Sources, Split, Validation
from preftune.reward import training
from preftune.reward.model import RewardModel
from preftune.reward.normalising import reference_samples


def training_picks(config: Config, split: Split, imported: list[Pick], own: list[Pick]) -> list[Pick]:
    """With prompts built as in PPO, none on a prompt that is set aside, and in an order of their own."""
    fitted = Fitter.load(config).fit([pick.prompt for pick in imported]).prompts + [p.prompt for p in own]
    set_aside = set_aside_keys(split, config.prompts)
    kept = [
        pick._replace(prompt=prompt)
        for pick, prompt in zip(imported + own, fitted, strict=True)
        if set_aside.isdisjoint(text_key(text, config.prompts) for text in {pick.prompt, prompt})
    ]
    return training.informative(sorted(kept, key=lambda pick: pick.key))


def fit_reward(
    config: Config,
    split: Split,
    picks: list[Pick],
    sources: Sources,
    folder: Path,
    may_go_on: Callable[[], None],
) -> RewardResult:
    """`may_go_on` raises if the work is to stop."""
    if left_out := sources.own + sum(sources.imported.values()) - len(picks):
        say(f"Leaving out {left_out} picks: their prompts are kept for testing, or they offer no choice")
    with progress("Reward model, %", 100) as show:

        def advance(share: float) -> None:
            may_go_on()
            show(int(100 * share))

        model, validation = Shared(_fit, config, picks, split.train, show=advance).local
    model.save(folder)
    (say if validation.beats_chance else warn)(describe_reward(validation))
    return RewardResult(**dict(validation), labels=len(picks), sources=sources)


def _fit(
    config: Config, picks: list[Pick], prompts: list[str], show: training.Show = lambda share: None
) -> tuple[RewardModel, Validation]:
    settings, generator = config.reward, seeded(config.seed, "reward")
    samples = reference_samples(
        Sampler.load(config.model, config), prompts, settings.norm_samples, config.seed
    )
    tunes_trunk = settings.kind == "full" or (settings.kind == "auto" and len(picks) >= settings.trunk_from)
    model = RewardModel.untrained(
        config.model, settings, placement(config), generator, tunes_trunk, config.sampling.template
    )
    model.batch_tokens = fit_for_training(model.trunk, config.memory)
    if settings.kind == "full":
        training.normalise_head(model, samples)
        validation = training.fine_tune(model, picks, settings, generator, show)
    elif tunes_trunk:
        questions = training.frozen_questions(model, picks, lambda share: show(share / 4))
        validation = training.fit_head_then_trunk(
            model, picks, questions, settings, generator, lambda share: show((1 + 3 * share) / 4)
        )
    else:
        validation = training.fit_head(model, picks, training.frozen_questions(model, picks, show), generator)
    training.normalise_head(model, samples)
    return model, validation
