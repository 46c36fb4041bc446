"""A round of PPO: where it starts from, and what becomes of one that was left unfinished."""

from pathlib import Path
from typing import Any

from preftune.console import say, warn
from preftune.errors import PreftuneError
from preftune.labels.scorers import Scorer
from preftune.run import recipes
from preftune.run.folder import CHECKPOINT
from preftune.run.needs import Upstream
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.run.rounds import Round
from preftune.run.state import Basis, Checkpoint, Course, TuningRecord
from preftune.run.versions import Versions
from preftune.runner import models
from preftune.runner.keeping import add_version, bring_back, repair_current, secure_current, write_checkpoint
from preftune.stages.ppo import Job, cut_short, tune
from preftune.tuning.checkpoints import Trained, load_checkpoint, load_trained


class Unusable(PreftuneError):
    """A checkpoint that no model can be made from."""


def tune_round(run: Run, plan: Plan, this: Round, judge: Scorer | None) -> None:
    config, done = run.config, plan.progress
    reward = plan.records.reward if config.reward.is_learned else None
    course = Course(
        inputs=plan.inputs("ppo"),
        basis=reward.basis if reward else Basis(),
        reward=reward.result if reward else None,
        follows=done.version if done else None,
        end=this.end,
        extra=this.extra,
        budget=config.ppo.iterations,
    )
    checkpoint = _tuner_state(run, plan.resumable)
    is_new_round = not (checkpoint and plan.unfinished)
    since = run.store.picks(plan.labeling.counted._replace(origin=plan.origin)) if is_new_round else []
    job = Job(
        config,
        models.reference(run),
        run.prompts,
        models.reward_folder(run) if reward else run.functions.get(config.reward.function),
        judge,
        plan.picks if plan.by_people else [],
        [pick for pick in since if pick.marked and not pick.written],
        checkpoint or (_trained(run, done) if done else None),
        this.end,
        config.ppo.iterations + this.extra,
    )

    def save(tuner: dict[str, Any]) -> None:
        with run.scratch() as out:
            run.commit(run.state.but(checkpoint=write_checkpoint(out, tuner, course, run.saved)))

    record = add_version(run, tune(job, run.brake, run.folder, save), course, run.saved)
    _report(run.folder / "policy", record, done)


def take_up_version(run: Run) -> None:
    """Repairs a damaged policy/. If the settings are again a version's, it needs no new tuning."""
    plan, versions = Plan(run), Versions(run)
    if plan.progress and run.damaged(plan.progress.files):
        repair_current(run)
    if plan.progress or plan.resumable:
        return
    for manifest in map(versions.manifest, reversed(versions.numbers())):
        course = manifest.tuning.course
        fits = course.budget == run.config.ppo.iterations and not plan.obstacles(course)
        if fits and versions.can_rebuild(manifest):
            secure_current(run)
            with run.scratch() as out:
                run.commit(bring_back(run, manifest, manifest.records.but(prompts=plan.records.prompts), out))
            say(f"Version {manifest.tuning.version} was tuned with these settings, and is back in policy/")
            return


def set_aside_unfinished(run: Run, even_if_resumable: bool = False) -> None:
    """Tuning that cannot go on becomes a version, before anything that it rests on is replaced."""
    plan = Plan(run)
    if not plan.unfinished or (plan.resumable and not even_if_resumable):
        return
    reason = "".join(f" ({reason})" for reason in plan.obstacles(plan.unfinished.course)[:1])
    try:
        record = keep_unfinished(run, plan.unfinished, is_current=False)
        say(f"The unfinished tuning does not go on{reason}. It is kept as version {record.version}")
    except Unusable as error:
        warn(f"the unfinished tuning can neither go on nor be kept: {error}")
        run.commit(run.state.but(checkpoint=None))


def keep_unfinished(run: Run, checkpoint: Checkpoint, is_current: bool) -> TuningRecord:
    """Makes a version of it, under the settings that it was tuned with."""
    config = recipes.build_config(checkpoint.saved.at(run.folder))
    then = checkpoint.course.inputs[Upstream.UNTUNED]
    warm = run.state.records.warm_start if config.warm_start.epochs else None
    then = warm.inputs.get("model") if warm else then
    if (
        models.reference(run, config).name == config.model
        and run.hasher.setting("model", config.model) != then
    ):
        raise Unusable(f"the model that the checkpoint was tuned from, {config.model}, has changed")
    if not (state := _tuner_state(run, checkpoint)):
        raise Unusable(f"{run.folder / CHECKPOINT} holds no usable checkpoint")
    here = {key: getattr(run.config, key) for key in ("device", "memory")}
    tuner = cut_short(config.model_copy(update=here), models.reference(run, config), state)
    record = add_version(run, tuner, checkpoint.course, checkpoint.saved, is_current)
    if is_current:
        _report(run.folder / "policy", record, None)
    return record


def _tuner_state(run: Run, checkpoint: Checkpoint | None) -> dict[str, Any] | None:
    saved = checkpoint and load_checkpoint(run.folder / CHECKPOINT)
    return saved["tuner"] if saved and checkpoint and saved.get("inputs") == checkpoint.name else None


def _trained(run: Run, done: TuningRecord) -> Trained | None:
    versions = Versions(run)
    digest = versions.manifest(done.version).trained if done.version in versions.numbers() else None
    if digest and versions.holds(digest):
        return load_trained(versions.path(digest))
    warn(f"version {done.version} has no checkpoint, so tuning starts again from the untuned model")
    return None


def _report(folder: Path, record: TuningRecord, before: TuningRecord | None) -> None:
    for problem in record.result.problems[len(before.result.problems) if before else 0 :]:
        warn(problem)
    say(f"Tuned for {record.result.episodes} episodes: {folder} (version {record.version})")
