"""What each stage depends on, and so which stages are out of date. Quick: it imports no torch."""

import shlex
from pathlib import Path
from typing import Any

from preftune.config import Scoring
from preftune.data.prompt_sources import source_files
from preftune.digest import digest, files_digest
from preftune.labels.functions import function_source
from preftune.labels.store import IMPORTED, PEOPLE, Pick
from preftune.run.folder import Run
from preftune.run.rounds import Round, schedule

# These change how the work is done, not what it is.
OPERATIONAL_PPO_KEYS = {"checkpoint_seconds", "trackers"}


class Plan:
    """Each `*_inputs` is a fingerprint. A stage is done when its record holds the current one."""

    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config

    @property
    def by_people(self) -> bool:
        return self.config.labeler.kind == "human"

    def prompt_files(self) -> str | None:
        """A source that has gone counts as unchanged, so that a run can move to another machine."""
        files = source_files(self.config.prompts.source)
        return files_digest(files) if files else self.run.record("prompts").get("files")

    def prompts_are_imported(self) -> bool:
        return not self.config.prompts.source and self.run.store.count_picks(IMPORTED) > 0

    def prompts_inputs(self) -> str:
        """Evaluating on fewer prompts keeps the split, and so retrains nothing."""
        config = self.config
        held_out = max(config.eval.prompts, self.run.record("prompts").get("wanted", 0))
        fit = (_model(config.model), config.sampling.max_tokens, config.sampling.template)
        return digest(config.prompts.model_dump(), self.prompt_files(), fit, config.seed, held_out)

    def warm_start_inputs(self) -> str:
        prompts = self.run.record("prompts")
        return digest(prompts.get("inputs"), prompts.get("train"), self.config.warm_start.model_dump())

    def origin(self) -> str:
        """All that decides which replies ρ gives to which training prompts."""
        config, train = self.config, self.run.record("prompts").get("train")
        start = self.warm_start_inputs() if config.warm_start.epochs else _model(config.model)
        return digest(start, config.sampling.model_dump(exclude={"batch"}), train, config.seed)

    def pool(self) -> str:
        """A person's picks stay in use whatever changes. A model's are made again."""
        return PEOPLE if self.by_people else digest(self.origin(), _scoring(self.config.labeler))

    def own_labels_due(self) -> int:
        """How many picks the run's own labeler must have given before the next round."""
        upcoming = self.next_round()
        return self._beside_imports(upcoming.labels if upcoming else self.config.labels.total)

    def own_label_count(self) -> int:
        count = self.run.store.count_picks(self.pool())
        return count if self.by_people else min(count, self._pick_limit())

    def label_count(self) -> int:
        return self.run.store.count_picks(IMPORTED) + self.own_label_count()

    def own_picks(self) -> list[Pick]:
        return self.run.store.picks(self.pool(), self._pick_limit())

    def picks(self) -> list[Pick]:
        return self.run.store.picks(IMPORTED) + self.own_picks()

    def reward_inputs(self) -> str:
        store, settings = self.run.store, self.config.reward.model_dump()
        picks = store.pick_ids(IMPORTED) + store.pick_ids(self.pool(), self._pick_limit())
        return digest(self.origin(), settings, _model(settings["encoder"]), self.config.precision, picks)

    def lineage(self) -> str:
        """While this stays the same, more episodes or labels continue the tuning instead of restarting it."""
        config = self.config
        reward: list[object] = [config.reward.model_dump(), self.pool(), self.run.store.excluded()]
        if not config.reward.is_learned:
            reward = [_scoring(config.reward), config.reward.norm_samples]
        settings = config.ppo.model_dump(exclude=OPERATIONAL_PPO_KEYS | {"episodes"})
        return digest(self.origin(), reward, settings, config.lora.model_dump(), config.precision)

    def progress(self) -> dict[str, Any]:
        """The record of the last round. Empty if the settings now ask for something else, or for less."""
        record = self.run.record("ppo")
        if not record or record["lineage"] != self.lineage():
            return {}
        has_more_labels = not self.by_people and record["own_labels"] > self.config.labels.total
        return (
            {} if has_more_labels or record["end"] - record["extra"] > self.config.ppo.iterations else record
        )

    def scheduled_round(self) -> Round | None:
        done = self.progress()
        return next(
            (r for r in schedule(self.config, done.get("extra", 0)) if r.end > done.get("end", 0)), None
        )

    def next_round(self) -> Round | None:
        """A reward model that is newer than the last scheduled round gets one more."""
        upcoming, done = self.scheduled_round(), self.progress()
        if upcoming or done["reward"] == self.reward_version():
            return upcoming
        length = schedule(self.config)[0].end
        return Round(done["end"] + length, done["extra"] + length, self.config.labels.total)

    def reward_version(self) -> str | None:
        return self.run.record("reward").get("inputs") if self.config.reward.is_learned else None

    def comparison_origin(self) -> str:
        """Names the blind comparisons of this policy with ρ, and the pool of their picks."""
        return digest(self.run.record("ppo").get("inputs"), self.run.record("prompts").get("held_out"))

    def eval_inputs(self) -> str:
        origin, references = self.comparison_origin(), self.run.record("prompts").get("references")
        judge = self.run.store.pick_ids(origin) if self.by_people else _scoring(self.config.labeler)
        return digest(origin, self.config.eval.model_dump(), judge, references)

    def is_current(self, stage: str) -> bool:
        return self.run.record(stage).get("inputs") == getattr(self, f"{stage}_inputs")()

    def stages(self) -> dict[str, str]:
        """Each stage's state in the current round: done, to do, or not needed."""
        due, has_prompts = self.own_labels_due(), self.is_current("prompts")
        labeled = self.own_label_count() >= due and (has_prompts or self.by_people or not due)
        if self.by_people:
            sampled = self.run.store.count_unseen(self.origin(), 1) > 0
        else:
            sampled = self.run.store.count_questions(self.origin()) >= due
        done = {"sample": labeled or (has_prompts and sampled), "label": labeled}
        done["reward"] = has_prompts and labeled and self.is_current("reward")
        rewarded = done["reward"] if self.config.reward.is_learned else has_prompts
        done["ppo"] = rewarded and not self.next_round()
        done["eval"] = done["ppo"] and self.is_current("eval")
        skipped = () if self.config.reward.is_learned else ("sample", "label", "reward")
        return {
            stage: "not needed" if stage in skipped else "done" if is_done else "to do"
            for stage, is_done in done.items()
        }

    def status(self) -> dict[str, Any]:
        stages, halt, done = self.stages(), self.run.store.halt_reason(), self.progress()
        command = "unhalt" if halt else next((name for name in stages if stages[name] == "to do"), None)
        rounds = schedule(self.config, done.get("extra", 0))
        return {
            "labels": self.label_count(),
            "labels_imported": self.run.store.count_picks(IMPORTED),
            "labels_total": self.config.labels.total,
            "labeler": self.config.labeler.kind,
            "rounds_done": sum(each.end <= done.get("end", 0) for each in rounds),
            "rounds": len(rounds),
            "stages": stages,
            "halted": halt,
            "problems": done["result"]["problems"] if done else [],
            "reward": self.run.record("reward").get("result") if self.is_current("reward") else None,
            "eval": self.run.record("eval").get("result") if stages["eval"] == "done" else None,
            "next": command and f"preftune {command} {shlex.quote(str(self.run.folder))}",
        }

    def _beside_imports(self, labels: int) -> int:
        return max(0, labels - self.run.store.count_picks(IMPORTED))

    def _pick_limit(self) -> int:
        """Importing more takes none of a model's picks out of use."""
        return -1 if self.by_people else self.config.labels.total


def _model(name: str) -> list[str]:
    folder = Path(name)
    is_local = folder.is_absolute() and folder.is_dir()
    return [name, files_digest(filter(Path.is_file, folder.iterdir()))] if is_local else [name]


def _scoring(settings: Scoring) -> list[object]:
    if settings.kind == "function":
        return [settings.function, function_source(settings.function)]
    return [_model(settings.classifier), settings.label, settings.with_prompt]
