"""PPO: tune π against the reward, with checkpoints, and export it."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers

from preftune.compute.ranks import Shared
from preftune.config import Config
from preftune.console import progress, say, warn
from preftune.data.files import replacing, write_json, write_text
from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.lm.sampling import Sampler
from preftune.report.model_card import render_card
from preftune.reward.normalising import normalise, reference_samples
from preftune.run.folder import Run
from preftune.run.plan import Plan
from preftune.run.recipes import flatten
from preftune.runner import models
from preftune.stages.warm_start import warm_start
from preftune.tuning.checks import Checker, hear_people
from preftune.tuning.export import export_policy
from preftune.tuning.tuner import Tuner


def ppo(run: Run) -> None:
    """Trains the next round. With `labels.rounds = 1`, that is all of it."""
    plan = Plan(run)
    with run.locked():
        prompts, reward_folder = warm_start(run).train, models.reward_folder(run)
        if run.config.reward.is_learned and not plan.is_current("reward"):
            warn(f"labels or settings have changed since `preftune reward {run.folder}` last ran")
        if not (this := plan.next_round()):
            return
        run.store.require_not_halted()
        config, accelerator, before = models.settings(run), make_accelerator(run), plan.progress()
        follows = before.get("inputs", plan.lineage())
        names = {
            "follows": follows,
            "inputs": digest(follows, plan.reward_version(), this, config.ppo.iterations),
        }
        notes = {
            "lineage": plan.lineage(),
            "reward": plan.reward_version(),
            "own_labels": plan.own_label_count(),
        }

        shared = Shared(_make_tuner, config, reward_folder, prompts, accelerator=accelerator)
        tuner, checkpoint = shared.local, run.folder / "checkpoint.pt"
        shared.call(Tuner.begin_round, this.end, config.ppo.iterations + this.extra)
        _resume(run, shared, checkpoint, names)

        def save() -> None:
            with replacing(checkpoint) as partial:
                accelerator.save(names | {"tuner": tuner.state_dict()}, partial)

        _train(run, shared, accelerator, save)
        shared.call(Tuner.end_round)
        save()
        result = {"episodes": tuner.guard.episodes, "problems": tuner.guard.problems}
        shutil.rmtree(run.folder / "adapter", ignore_errors=True)
        with run.producing("ppo", names["inputs"]) as (out, record):
            export_policy(config, tuner.trunk_weights(), out)
            write_json(
                out / "policy" / "training.json", {"batches": tuner.history, "checks": tuner.guard.checks}
            )
            write_text(out / "policy" / "README.md", render_card(run, result))
            record |= notes | {"end": this.end, "extra": this.extra, "result": result}
    for problem in tuner.guard.problems[len(before["result"]["problems"]) if before else 0 :]:
        warn(problem)
    say(f"Tuned for {result['episodes']} episodes: {run.folder / 'policy'}")


def make_accelerator(run: Run) -> Accelerator:
    trackers, available = run.config.ppo.trackers, [str(tracker) for tracker in get_available_trackers()]
    for tracker in set(trackers) - set(available):
        raise PreftuneError(
            f"ppo.trackers: {tracker!r} is not installed (found: {', '.join(available) or 'none'})"
        )
    # Precision is ours to manage: autocast would convert every weight again on each pass.
    return Accelerator(
        mixed_precision="no", log_with=[*trackers] or None, project_dir=run.folder / "trackers"
    )


def _make_tuner(
    config: Config, reward_folder: Path | None, prompts: list[str], accelerator: Accelerator | None = None
) -> Tuner:
    scorer = models.load_reward(reward_folder, config)
    policy = models.trainable_policy(config)
    if not config.reward.is_learned:
        sampler = Sampler(policy, config.sampling)
        scorer = normalise(
            scorer, reference_samples(sampler, prompts, config.reward.norm_samples, config.seed)
        )
    return Tuner(policy, scorer, prompts, config, accelerator)


def _train(run: Run, shared: Shared[Tuner], accelerator: Accelerator, save: Callable[[], None]) -> None:
    tuner, settings, saved_at = shared.local, run.config.ppo, time.monotonic()
    total, checker = tuner.end * settings.batch, Checker(run, shared)
    with _metrics_log(run, tuner, accelerator) as log, progress("PPO", total, tuner.episodes) as show:
        while not tuner.is_finished:
            metrics = shared.call(Tuner.iterate)
            checker.check_if_due()
            log(metrics)
            show(tuner.episodes, f"reward {metrics['reward']:+.2f}  KL {metrics['kl']:.1f}")
            if run.store.halt_reason() or time.monotonic() - saved_at >= settings.checkpoint_seconds:
                save()
                saved_at = time.monotonic()
            run.store.require_not_halted()


@contextmanager
def _metrics_log(
    run: Run, tuner: Tuner, accelerator: Accelerator
) -> Iterator[Callable[[dict[str, float]], None]]:
    path = run.folder / "metrics.jsonl"
    write_text(path, "".join(json.dumps(metrics) + "\n" for metrics in tuner.history))
    accelerator.init_trackers(
        "preftune", {key: str(value) for key, value in flatten(run.config.model_dump()).items()}
    )
    with path.open("a", encoding="utf-8") as file:

        def log(metrics: dict[str, float]) -> None:
            print(json.dumps(metrics), file=file, flush=True)
            accelerator.log(metrics, step=int(metrics["episodes"]))

        try:
            yield log
        finally:
            for tracker in accelerator.trackers:  # `end_training` would also disband the ranks
                tracker.finish()


def _resume(run: Run, shared: Shared[Tuner], path: Path, names: dict[str, str]) -> None:
    """From the middle of this round, or from the end of the one before."""
    saved = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
    is_new_round = saved.get("inputs") == names["follows"]
    is_unfinished = (
        saved.get("follows") == names["follows"] and saved["tuner"]["iteration"] < shared.local.end
    )
    if is_new_round or is_unfinished or saved.get("inputs") == names["inputs"]:
        shared.call(Tuner.load_state_dict, saved["tuner"])
        say(f"Resuming PPO at episode {shared.local.episodes}")
        if is_new_round:
            hear_people(run, shared)
    elif Plan(run).progress():
        warn(f"{path} is gone, so tuning starts again from the untuned model")
