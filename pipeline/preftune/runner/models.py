"""The models that a run's config names."""

from pathlib import Path

from preftune.compute.device import Placement, choose_placement
from preftune.config import Config
from preftune.errors import PreftuneError
from preftune.labels.scorers import Scorer
from preftune.lm.model import LanguageModel
from preftune.lm.sampling import Sampler
from preftune.reward.classifier import load_scorer
from preftune.reward.model import RewardModel
from preftune.run.folder import Run


def placement(config: Config) -> Placement:
    return choose_placement(config.device, config.precision)


def settings(run: Run) -> Config:
    """The run's config, with `model` naming ρ: after a warm start, that is its result."""
    if not run.config.warm_start.epochs:
        return run.config
    if not run.record("warm_start"):
        raise PreftuneError(f"the warm start has not run yet: run `preftune sample {run.folder}`")
    return run.config.model_copy(update={"model": str(run.folder.resolve() / "warm")})


def reference_sampler(run: Run) -> Sampler:
    return load_sampler(settings(run).model, run.config)


def policy_sampler(run: Run) -> Sampler:
    if not run.record("ppo"):
        raise PreftuneError(f"there is no tuned model yet: run `preftune ppo {run.folder}`")
    return load_sampler(str(run.folder.resolve() / "policy"), run.config)


def model_labeler(run: Run) -> Scorer:
    return load_scorer(run.config.labeler, placement(run.config).device)


def reward_scorer(run: Run) -> Scorer:
    return load_reward(reward_folder(run), run.config)


def reward_folder(run: Run) -> Path | None:
    """None when the reward is not learned."""
    if run.config.reward.is_learned and not run.record("reward"):
        raise PreftuneError(f"there is no reward model yet: run `preftune reward {run.folder}`")
    return run.folder.resolve() / "reward" if run.config.reward.is_learned else None


def load_reward(folder: Path | None, config: Config) -> Scorer:
    where = placement(config)
    return RewardModel.load(folder, where) if folder else load_scorer(config.reward, where.device)


def load_sampler(name: str, config: Config) -> Sampler:
    sampling = config.sampling
    model = LanguageModel.load(name, placement(config), sampling.temperature, template=sampling.template)
    return Sampler(model, sampling)


def trainable_policy(config: Config) -> LanguageModel:
    return LanguageModel.load(
        config.model,
        placement(config),
        config.sampling.temperature,
        trainable=True,
        template=config.sampling.template,
        lora=config.lora,
        seed=config.seed,
    )
