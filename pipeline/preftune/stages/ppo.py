"""PPO: tune π against the reward for one round, and export it."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from preftune.compute.device import placement
from preftune.compute.ranks import Shared
from preftune.config import Config
from preftune.console import progress, say
from preftune.data.files import write_json
from preftune.labels.brake import Brake
from preftune.labels.functions import Function
from preftune.labels.scorers import Scorer
from preftune.labels.store import Pick
from preftune.lm.base import Source
from preftune.lm.model import LanguageModel
from preftune.lm.sampling import Sampler
from preftune.results import Split, TuningResult
from preftune.reward.classifier import load_scorer
from preftune.reward.model import RewardModel
from preftune.reward.normalising import normalise, reference_samples
from preftune.tuning.checkpoints import Trained, saving
from preftune.tuning.checks import Checker
from preftune.tuning.export import Export
from preftune.tuning.health import Verdict, prefer_shorter
from preftune.tuning.metrics import metrics_log
from preftune.tuning.tuner import Tuner


class Job(NamedTuple):
    config: Config
    reference: Source
    split: Split
    reward: Path | Function | None  # a learned one's folder, or else the callable that the config stands for
    judge: Scorer | None  # None for people
    picks: list[Pick]
    verdicts: list[Pick]  # people's picks among replies of ρ and of the π that this round starts from
    start: dict[str, Any] | Trained | None  # a checkpoint's tuner, a version's weights, or ρ
    end: int
    budget: int  # the iteration at which the learning rate would reach 0


def tune(job: Job, brake: Brake, logs: Path, save: Callable[[dict[str, Any]], None]) -> Tuner:
    """The brake stops it at a checkpoint."""
    shared, settings = _begin(job), job.config.ppo
    tuner, saved_at = shared.local, time.monotonic()
    checker = Checker(shared, job.split.validation or job.split.train, job.judge)
    with (
        metrics_log(logs, job.config, tuner.history) as log,
        progress("PPO", tuner.end * settings.batch, tuner.episodes) as show,
        saving(save) as checkpoint,
    ):
        while not tuner.is_finished:
            metrics = shared.call(Tuner.iterate)
            checker.check_if_due()
            log(metrics)
            show(tuner.episodes, f"reward {metrics['reward']:+.2f}  KL {metrics['kl']:.1f}")
            is_due = brake.is_on or time.monotonic() - saved_at >= settings.checkpoint_seconds
            if is_due and not tuner.is_finished:
                checkpoint(tuner)
                saved_at = time.monotonic()
                brake.check()
    shared.call(Tuner.end_round)
    return tuner


def cut_short(config: Config, reference: Source, checkpoint: dict[str, Any]) -> Tuner:
    """The tuner as if its round had ended at the checkpoint."""
    tuner = Tuner(
        LanguageModel.of(config, reference, trainable=True), lambda prompts, replies: [], [], config
    )
    tuner.load_state_dict(checkpoint)
    tuner.begin_round(tuner.iteration, tuner.budget)
    tuner.end_round()
    return tuner


def export(config: Config, base: str, tuner: Tuner, folder: Path) -> TuningResult:
    Export(config, base, tuner.trunk_weights()).as_policy(folder)
    write_json(folder / "policy" / "training.json", {"batches": tuner.history, "checks": tuner.guard.checks})
    return TuningResult(episodes=tuner.guard.episodes, problems=tuner.guard.problems)


def _begin(job: Job) -> Shared[Tuner]:
    shared = Shared(_make_tuner, job.config, job.reference, job.reward, job.split.train)
    if isinstance(job.start, Trained):
        shared.call(Tuner.go_on_from, *job.start)
    elif job.start:
        shared.call(Tuner.load_state_dict, job.start)
    if job.start:
        say(f"Resuming PPO at episode {shared.local.episodes}")
    shared.call(Tuner.begin_round, max(job.end, shared.local.iteration), job.budget)
    if not job.judge:
        verdict = None
        if job.verdicts and job.start:
            share = fmean(pick.marked_share for pick in job.verdicts)
            verdict = Verdict(share, len(job.verdicts), shared.local.history[-1]["reward"])
        shared.call(_hear_people, prefer_shorter(job.picks), verdict)
    return shared


def _make_tuner(config: Config, start: Source, reward: Path | Function | None, prompts: list[str]) -> Tuner:
    policy = LanguageModel.of(config, start, trainable=True)
    if isinstance(reward, Path):
        return Tuner(policy, RewardModel.load(reward, placement(config)), prompts, config)
    scorer = load_scorer(config.reward, placement(config).device, reward)
    samples = reference_samples(
        Sampler(policy, config.sampling), prompts, config.reward.norm_samples, config.seed
    )
    return Tuner(policy, normalise(scorer, samples), prompts, config)


def _hear_people(tuner: Tuner, like_short_replies: bool, verdict: Verdict | None) -> None:
    tuner.guard.health.may_shrink = like_short_replies
    if verdict:
        tuner.guard.hear(verdict)
