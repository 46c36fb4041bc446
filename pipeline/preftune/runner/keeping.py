"""Turns a tuner into a version, and a version back into the run's files."""

import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.console import say, warn
from preftune.data.files import read_json, write_json
from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.lm.base import Source
from preftune.lm.loading import adapter_base, hub_revision
from preftune.report.model_card import render_card
from preftune.report.page import render_report
from preftune.results import Background, Evaluation, Headline
from preftune.run import recipes
from preftune.run.folder import CHECKPOINT
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.run.state import Checkpoint, Course, Files, Record, Records, Saved, State, TuningRecord
from preftune.run.versions import Manifest, Versions, is_weights, link_or_copy
from preftune.runner import models
from preftune.stages.ppo import export
from preftune.tuning.checkpoints import load_trained, save_checkpoint, save_trained
from preftune.tuning.export import Export
from preftune.tuning.metrics import write_metrics
from preftune.tuning.tuner import Tuner

GENERATION = "policy/generation_config.json"


def _background(config: Config, records: Records, course: Course) -> Background:
    warm = records.warm_start.result if records.warm_start and config.warm_start.epochs else None
    return Background(
        chat=bool(records.prompts and records.prompts.result.chat), warm_start=warm, reward=course.reward
    )


def write_checkpoint(out: Path, tuner: dict[str, Any], course: Course, saved: Saved) -> Checkpoint:
    course = course.but(end=tuner["iteration"])
    save_checkpoint(out / CHECKPOINT, name := digest(course.model_dump()), tuner)
    return Checkpoint(name=name, course=course, saved=saved)


def add_version(
    run: Run, tuner: Tuner, course: Course, saved: Saved, is_current: bool = True
) -> TuningRecord:
    """With `is_current`, it also takes the place of policy/."""
    secure_current(run)
    state, versions, config = run.state, Versions(run), recipes.build_config(saved.at(run.folder))
    base, number = models.reference(run, config).name, max([state.last_version, *versions.numbers()]) + 1
    with run.scratch() as out:
        result = export(config, base, tuner, out)
        card = render_card(config, _background(config, state.records, course), result, None)
        (out / "policy" / "README.md").write_text(card, encoding="utf-8")
        files = run.hasher.tree(out)
        save_trained(out.parent / "trained", tuner)
        trained = versions.add_file(out.parent / "trained", may_share=True)
        checkpoint = write_checkpoint(out, tuner.state_dict(), course, saved).but(is_kept=True)
        record = TuningRecord(
            course=checkpoint.course,
            files=files,
            result=result,
            version=number,
            weights=digest(trained, course.inputs),
        )
        records = state.records.but(ppo=record, eval=None)
        kept = _keep_base(run, base)
        versions.write(Manifest(made=_now(), saved=saved, records=records, trained=trained, base=kept), out)
        if not is_current:
            for name in files:
                (out / name).unlink()
        run.commit(
            state.but(
                records=records if is_current else state.records, checkpoint=checkpoint, last_version=number
            )
        )
    return record


def add_evaluation(run: Run, plan: Plan, result: Evaluation) -> None:
    """To the run, and to the version that it is about."""
    tuning = plan.progress
    assert tuning
    secure_current(run)
    config, versions = run.config, Versions(run)
    story, manifest = _background(config, plan.records, tuning.course), versions.manifest(tuning.version)
    training = read_json(run.folder / "policy" / "training.json")
    with run.scratch() as out:
        report = render_report(run.folder.resolve().name, config, story, tuning.result, training, result)
        (out / "report.html").write_text(report, "utf-8")
        (out / "policy").mkdir()
        (out / "policy" / "README.md").write_text(render_card(config, story, tuning.result, result), "utf-8")
        _serve_as_judged(run, manifest, out)
        write_json(out / "eval.json", result.model_dump(exclude_none=True))
        record = Record(
            inputs=plan.inputs("eval"), files=run.hasher.tree(out), result=Headline(**dict(result))
        )
        # A budget may have been raised since, for a version that is still to come.
        budgets = {key: manifest.saved.settings[key] for key in ("ppo.episodes", "labels.total")}
        saved = run.saved.but(settings=run.saved.settings | budgets)
        records = manifest.records.but(prompts=plan.records.prompts, ppo=tuning, eval=record)
        versions.write(manifest.but(saved=saved, records=records), out)
        run.commit(run.state.with_records(eval=record).but(seen=plan.seen))


def _serve_as_judged(run: Run, manifest: Manifest, out: Path) -> None:
    """`eval.temperature` may have changed since the export."""
    if (exported := manifest.tuning.files.get(GENERATION)) and Versions(run).holds(exported):
        settings = read_json(Versions(run).path(exported))
        if settings.get("temperature", 1) != run.config.serving_temperature:
            write_json(out / GENERATION, settings | {"temperature": run.config.serving_temperature})


def secure_current(run: Run) -> None:
    """If versions/ has lost the model in policy/, it is kept whole before anything replaces it."""
    state, versions = run.state, Versions(run)
    if not (record := state.records.ppo) or run.damaged(record.files):
        return
    manifest = Manifest(made=_now(), saved=run.saved, records=state.records)
    if record.version in versions.numbers():
        manifest = versions.manifest(record.version)
        if versions.can_rebuild(manifest):
            return
    with run.scratch() as out:
        versions.write(manifest.but(records=state.records, trained=None, base=None), out)
        run.commit(state)


def bring_back(run: Run, manifest: Manifest, records: Records, out: Path) -> State:
    """Writes into `out` whatever the run lacks of these records' files, and returns the state to commit.

    A result other than the model is dropped if its files are lost: its stage can make it again.
    """
    versions, tuning = Versions(run), records.ppo or manifest.tuning
    lacking = {name: d for name, d in records.files().items() if not run.hasher.matches(run.folder / name, d)}
    if manifest.base and any(map(is_weights, lacking)):
        _rebuild_weights(run, manifest, out)
        others = {name: d for name, d in tuning.files.items() if not is_weights(name)}
        records = records.but(ppo=tuning.but(files=others | run.hasher.tree(out)))
        lacking = {name: d for name, d in lacking.items() if not is_weights(name)}
    lost = {name for name, d in lacking.items() if not versions.holds(d)}
    if lost & tuning.files.keys():
        raise PreftuneError(f"version {tuning.version} is damaged: {versions.folder} has lost {min(lost)}")
    records = records.but(
        **{stage: None for stage, record in records if record and lost & record.files.keys()}
    )
    for name in lacking.keys() & records.files().keys():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (link_or_copy if name.startswith("reward/") else shutil.copyfile)(
            versions.path(lacking[name]), out / name
        )
    if "policy/training.json" in lacking:
        write_metrics(out, read_json(out / "policy" / "training.json")["batches"])
    return run.state.but(records=records)


def version_source(run: Run, manifest: Manifest, scratch: Path) -> Source:
    """Its model, for loading. What the run does not have ready is written into `scratch`."""
    versions, tuning, current = Versions(run), manifest.tuning, run.state.records.ppo
    if current and current.version == tuning.version and not run.damaged(current.files):
        return models.tuned(run)
    if not versions.can_rebuild(manifest):
        raise PreftuneError(f"version {tuning.version} is damaged: {versions.folder} has lost some of it")
    out = scratch / "new"
    for name in manifest.files().keys() & tuning.files.keys():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(versions.path(manifest.files()[name]), out / name)
    if not manifest.base:
        return Source(str(out / "policy"))
    base, revision = _base_in(run, manifest, scratch)
    if (out / "adapter").is_dir() and revision == hub_revision(base):
        return Source(base, out / "adapter")
    _rebuild_weights(run, manifest, out)
    return Source(str(out / "policy"))


def repair_current(run: Run) -> None:
    """Makes a damaged policy/ again from its version, or else forgets it so that it is tuned again."""
    state = run.state
    assert state.records.ppo
    number = state.records.ppo.version
    try:
        with run.scratch() as out:
            run.commit(bring_back(run, Versions(run).manifest(number), state.records, out))
        say(f"Made {run.folder / 'policy'} again from version {number}")
    except PreftuneError as error:
        warn(f"the tuned model is damaged, and must be tuned again: {error}")
        run.commit(state.with_records(ppo=None, eval=None))


def _keep_base(run: Run, name: str) -> Files | str | None:
    """A folder can change, so its files are kept. An adapter rests on yet another model, so it is no base."""
    if adapter_base(name):
        return None
    if not Path(name).is_absolute():
        return hub_revision(name)
    return {file: Versions(run).add_file(Path(name, file)) for file in run.hasher.model_files(Path(name))}


def _rebuild_weights(run: Run, manifest: Manifest, out: Path) -> None:
    versions, config = Versions(run), recipes.build_config(manifest.saved.at(run.folder))
    if not (manifest.trained and versions.can_rebuild(manifest)):
        raise PreftuneError(
            f"version {manifest.tuning.version} is damaged: {versions.folder} has lost its weights"
        )
    (base, revision), whole = _base_in(run, manifest, out.parent), out.parent / "whole"
    Export(config, base, load_trained(versions.path(manifest.trained)).weights, revision).whole(whole)
    (out / "policy").mkdir(exist_ok=True)
    for path in list(whole.iterdir()):
        if is_weights(name := f"policy/{path.name}"):
            path.replace(out / name)


def _base_in(run: Run, manifest: Manifest, scratch: Path) -> tuple[str, str | None]:
    """The name and the revision of the model that a version was tuned from."""
    if not isinstance(manifest.base, dict):
        return manifest.saved.at(run.folder)["model"], manifest.base
    if not (folder := scratch / "base").exists():
        folder.mkdir()
        for name, file in manifest.base.items():
            link_or_copy(Versions(run).path(file), folder / name)
    return str(folder), None


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
