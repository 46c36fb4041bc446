"""Reward: fit r(x, y) to the picks, and normalise it on samples from ρ."""

from typing import Any

from preftune.compute.memory import fit_for_training
from preftune.compute.ranks import Shared
from preftune.compute.seeding import seeded
from preftune.config import Config
from preftune.console import progress, say, warn
from preftune.errors import PreftuneError
from preftune.labels.store import IMPORTED, PEOPLE, Pick
from preftune.report.summary import describe_reward
from preftune.reward.model import RewardModel
from preftune.reward.normalising import Samples, normalise, reference_samples
from preftune.reward.training import (
    Show,
    fine_tune,
    fit_head,
    fit_head_then_trunk,
    frozen_questions,
    informative,
)
from preftune.reward.validation import Validation
from preftune.run.folder import Run
from preftune.run.plan import Plan
from preftune.runner import models
from preftune.stages.prompts import make_fitter
from preftune.stages.warm_start import warm_start


def reward(run: Run) -> None:
    """Uses the picks that are in, so it can run while people are still labeling."""
    plan = Plan(run)
    with run.locked():
        prompts = warm_start(run)
        if not run.config.reward.is_learned or plan.is_current("reward"):
            return
        run.store.require_not_halted()
        inputs, sources, picks = plan.reward_inputs(), _sources(plan), _picks(plan, set(prompts.held_out))

        with progress("Reward model, %", 100) as show:

            def advance(share: float) -> None:
                run.store.require_not_halted()
                show(int(100 * share))

            model, validation = Shared(_fit, models.settings(run), picks, prompts.train, show=advance).local

        with run.producing("reward", inputs) as (out, record):
            model.save(out / "reward")
            record["result"] = validation._asdict() | {"labels": len(picks), "sources": sources}
    (say if validation.beats_chance else warn)(describe_reward(record["result"]))


def _picks(plan: Plan, held_out: set[str]) -> list[Pick]:
    """With prompts built as in PPO, and none that the evaluation uses."""
    picks, fitter = plan.run.store.picks(IMPORTED), make_fitter(plan.config)
    fitted = fitter.fit([pick.prompt for pick in picks]).prompts
    picks = [pick._replace(prompt=prompt) for pick, prompt in zip(picks, fitted, strict=True)]
    if not (picks := picks + plan.own_picks()):
        raise PreftuneError(f"there are no labels yet: run `preftune label {plan.run.folder}`")
    kept = [pick for pick in picks if pick.prompt not in held_out]
    if len(kept) < len(picks):
        say(f"Leaving out {len(picks) - len(kept)} picks on prompts that are held out for evaluation")
    return informative(kept)


def _sources(plan: Plan) -> dict[str, Any]:
    store = plan.run.store
    return {
        "imported": store.sources(IMPORTED),
        "own": plan.own_label_count(),
        "people": len(store.sources(PEOPLE)),
        "model": None if plan.by_people else plan.config.labeler.public_name,
    }


def _fit(
    config: Config, picks: list[Pick], prompts: list[str], show: Show = lambda share: None
) -> tuple[RewardModel, Validation]:
    settings, generator = config.reward, seeded(config.seed, "reward")
    samples = reference_samples(
        models.load_sampler(config.model, config), prompts, settings.norm_samples, config.seed
    )
    tunes_trunk = settings.kind == "full" or (settings.kind == "auto" and len(picks) >= settings.trunk_from)
    model = RewardModel.untrained(
        config.model, settings, models.placement(config), generator, tunes_trunk, config.sampling.template
    )
    model.batch_tokens = fit_for_training(model.trunk, config.memory)
    if settings.kind == "full":
        normalise_head(model, samples)
        validation = fine_tune(model, picks, settings, generator, show)
    elif tunes_trunk:
        questions = frozen_questions(model, picks, lambda share: show(share / 4))
        validation = fit_head_then_trunk(
            model, picks, questions, settings, generator, lambda share: show((1 + 3 * share) / 4)
        )
    else:
        validation = fit_head(model, picks, frozen_questions(model, picks, show), generator)
    normalise_head(model, samples)
    return model, validation


def normalise_head(model: RewardModel, samples: Samples) -> None:
    fit = normalise(model, samples)
    model.head.gain.mul_(fit.gain)
    model.head.bias.mul_(fit.gain).add_(fit.bias)
