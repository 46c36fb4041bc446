"""Brings a run folder of format 1, or one that has lost its state.json, up to date."""

import os
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from preftune.config import flatten
from preftune.console import say, warn
from preftune.data.files import read_json, write_json
from preftune.data.prompt_sources import is_local, read_texts, source_files
from preftune.data.splitting import text_key
from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.labels.store import IMPORTED, PEOPLE
from preftune.results import Headline, RewardResult, Split, TuningResult, WarmStartResult
from preftune.run import recipes
from preftune.run.folder import CHECKPOINT, CONFIG, STATE, RunFolder
from preftune.run.format_1 import Format1
from preftune.run.identity import MODEL_SUFFIXES
from preftune.run.needs import Stage
from preftune.run.paths import relocated
from preftune.run.plan import Plan
from preftune.run.state import (
    FORMAT,
    Basis,
    Checkpoint,
    Course,
    Files,
    Inputs,
    Record,
    RewardRecord,
    Saved,
    SplitDigests,
    State,
    TuningRecord,
    WarmRecord,
)
from preftune.run.versions import Manifest, Versions, is_weights


def rebuild_state(run: RunFolder) -> None:
    """The version that is in policy/ has the records."""
    versions, state = Versions(run), State(home=str(run.folder.resolve()))
    with run.locked(), run.scratch() as out:
        manifests = list(map(versions.manifest, versions.numbers()))
        intact = [manifest for manifest in manifests if not run.damaged(manifest.tuning.files)]
        if manifests:
            state = state.but(records=(intact or manifests)[-1].records)
        settings = recipes.renamed(recipes.read_toml(run.folder / CONFIG))
        run.config = recipes.build_config(settings)
        recipes.write_config(run.config, out / CONFIG)
        run.store.assume_instruction(run.config.labeler.wording)
        run.commit(state, ours={})
    warn(f"{run.folder / STATE} was gone, and has been rebuilt")


def upgrade(run: RunFolder) -> None:
    """What was done under format 1's rules gets a record under today's. A tuned model becomes version 1."""
    if not os.access(run.folder, os.W_OK):
        raise PreftuneError(f"{run.folder} is from an earlier release, and must be writable to be upgraded")
    with run.locked():
        if (old := read_json(run.folder / STATE))["preftune_format"] == FORMAT:
            return
        with run.scratch() as out:
            state, ours = _Upgrade(run, old, out).state_and_files()
            run.commit(state, ours)
    say(f"Upgraded {run.folder} to format {FORMAT}")


class _Upgrade:
    def __init__(self, run: RunFolder, old: dict[str, Any], out: Path) -> None:
        self.run, self.out, written = run, out, recipes.read_toml(run.folder / CONFIG)
        # Format 1 did not note where it lay, but a config file that has moved with it shows the way.
        source, here = Path(old["source"]), run.folder.resolve()
        found = (folder for folder in here.parents if (folder / source.name).is_file())
        base = (
            next(found, source.parent)
            if source.is_absolute() and source.parent not in here.parents
            else source.parent
        )
        settings, given = (
            relocated(recipes.renamed(s), source.parent, base) for s in (written, old["given"])
        )
        run.config = recipes.build_config(settings)
        self.then = Format1(run, old["stages"], written)
        self.state = State(home=str(here), source=str(base / source.name), given=given)
        self.saved = Saved(settings=flatten(run.config.model_dump()), home=str(here))

    def state_and_files(self) -> tuple[State, Files]:
        run, then = self.run, self.then
        recipes.write_config(run.config, self.out / CONFIG)
        run.store.assume_instruction(run.config.labeler.wording)
        ours = self._files("prompts")
        if then.record("prompts"):
            self._prompts()
        if record := then.record("warm_start"):
            result = WarmStartResult(**record["result"])
            self._add(warm_start=WarmRecord(**self._common("warm_start"), result=result))
        plan = self._plan()
        then.rename_in_store(plan.origin, plan.pool)
        if then.record("ppo"):
            self._tuning(plan.pool)
        if record := then.record("reward"):
            self._add(
                reward=RewardRecord(**self._common("reward"), result=self._reward, basis=self._plan().basis)
            )
        if record := then.record("eval"):
            headline = Headline(**record["result"], best_of_four=record["result"]["judge"] == "people")
            write_json(self.out / "eval.json", read_json(run.folder / "eval.json") | headline.model_dump())
            ours |= self._files("eval")
            files = self._files("eval") | {"eval.json": run.hasher.file(self.out / "eval.json")}
            self._add(eval=Record(**self._common("eval") | {"files": files}, result=headline))
        self._checkpoint()
        if self.state.records.ppo:
            made = datetime.fromtimestamp((run.folder / "policy").stat().st_mtime).astimezone().isoformat()
            Versions(run).write(Manifest(made=made, saved=self.saved, records=self.state.records), self.out)
        return self.state.but(seen=self._plan().seen), ours

    def _plan(self) -> Plan:
        return Plan(self.run, self.state)

    def _add(self, **records: object) -> None:
        self.state = self.state.with_records(**records)

    def _inputs(self, stage: Stage) -> Inputs:
        return self._plan().inputs(stage) if self.then.is_current(stage) else {}

    def _files(self, stage: Stage) -> Files:
        files, folder, hasher = {}, self.run.folder, self.run.hasher
        for name in self.then.record(stage).get("outputs", ()):
            if (folder / name).is_file():
                files[name] = hasher.file(folder / name)
            else:  # anything else in there is the user's
                tree = hasher.tree(folder / name).items()
                files |= {
                    f"{name}/{file}": d for file, d in tree if file.endswith((*MODEL_SUFFIXES, "README.md"))
                }
        return files

    def _common(self, stage: Stage) -> dict[str, Any]:
        return {"inputs": self._inputs(stage), "files": self._files(stage)}

    @cached_property
    def _reward(self) -> RewardResult:
        return RewardResult(**self.then.record("reward")["result"])

    def _prompts(self) -> None:
        record, settings = self.then.record("prompts"), self.run.config.prompts
        sides = read_json(self.run.folder / "prompts.json")
        keys = {p: text_key(p, settings) for side in ("train", "validation", "held_out") for p in sides[side]}
        split = Split(**sides, keys=keys, wanted=record["wanted"], chat=record["chat"])
        write_json(self.out / "prompts.json", split.model_dump())
        files = {"prompts.json": self.run.hasher.file(self.out / "prompts.json")}
        self._add(prompts=(prompts := Record(inputs={}, files=files, result=SplitDigests.of(split))))
        # Format 1 knew files by their times, and missed later imports. The texts themselves tell more.
        is_same = True
        if not settings.source:
            is_same = {text_key(p.prompt, settings) for p in self._plan().imported} == {*keys.values()}
        elif (
            is_local(settings.source)
            and source_files(settings.source)
            and not self.then.has_same_prompt_files()
        ):
            is_same = {text_key(t, settings) for t, _ in read_texts(settings) if t.strip()} == {
                *keys.values()
            }
        self._add(prompts=prompts.but(inputs=self._inputs("prompts") if is_same else {}))

    def _course(self, basis: Basis, follows: int | None, end: int, extra: int, inputs: Inputs) -> Course:
        reward = self._reward if self.run.config.reward.is_learned and self.then.record("reward") else None
        budget = self.run.config.ppo.iterations
        return Course(
            inputs=inputs, basis=basis, reward=reward, follows=follows, end=end, extra=extra, budget=budget
        )

    def _tuning(self, pool: str) -> None:
        record, store, config = self.then.record("ppo"), self.run.store, self.run.config
        basis, own = Basis(), store.picks(pool)
        if config.reward.is_learned:
            has_all = (
                self.then.is_current("reward") and record["reward"] == self.then.record("reward")["inputs"]
            )
            picks = own[: record["own_labels"]] + store.picks(IMPORTED) * has_all
            count = len(own) if pool == PEOPLE else min(len(own), config.labels.total)
            batches = [(pool, count)] if count and pool != PEOPLE else []
            basis = Basis(keys=" ".join(sorted(pick.key for pick in picks)), batches=batches, own=count)
        course, files = (
            self._course(basis, None, record["end"], record["extra"], self._inputs("ppo")),
            self._files("ppo"),
        )
        weights = digest([value for name, value in files.items() if is_weights(name)])
        result = TuningResult(**record["result"])
        self._add(ppo=TuningRecord(course=course, files=files, result=result, version=1, weights=weights))
        checkpoint = Checkpoint(name=record["inputs"], course=course, saved=self.saved, is_kept=True)
        self.state = self.state.but(last_version=1, checkpoint=checkpoint)

    def _checkpoint(self) -> None:
        """One from the middle of the coming round."""
        plan, path = self._plan(), self.run.folder / CHECKPOINT
        if not (this := plan.next_round) or not path.exists():
            return
        from preftune.tuning.checkpoints import load_checkpoint  # torch is slow to import

        saved, done = load_checkpoint(path), plan.progress
        if saved and saved["follows"] == (self.then.record("ppo")["inputs"] if done else self.then.lineage):
            end = saved["tuner"]["iteration"]
            course = self._course(
                plan.basis, done.version if done else None, end, this.extra, plan.inputs("ppo")
            )
            self.state = self.state.but(
                checkpoint=Checkpoint(name=saved["inputs"], course=course, saved=self.saved)
            )
