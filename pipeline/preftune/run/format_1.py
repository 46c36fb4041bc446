"""Format 1's fingerprints, which tell the upgrade what such a run had finished."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from preftune.config import flatten
from preftune.data.prompt_sources import source_files
from preftune.digest import digest
from preftune.labels.store import IMPORTED, PEOPLE
from preftune.run import recipes
from preftune.run.folder import RunFolder


class Format1:
    def __init__(self, run: RunFolder, records: dict[str, Any], written: recipes.Settings) -> None:
        """`written` are its settings as it saved them. `run.config` has the paths of today."""
        self.run, self.config, self.records = run, run.config, records
        typed = flatten(recipes.build_config(written).model_dump())
        self.written, self.now = {key: typed[key] for key in written}, flatten(run.config.model_dump())
        self.by_people = self.config.labeler.kind == "human"
        self.renamed_pool = ""

    def record(self, stage: str) -> dict[str, Any]:
        record = self.records.get(stage, {})
        return record if all((self.run.folder / name).exists() for name in record.get("outputs", ())) else {}

    def is_current(self, stage: str) -> bool:
        if stage == "ppo":
            return self.record(stage)["lineage"] == self.lineage
        return self.record(stage)["inputs"] == getattr(self, f"_{stage}_inputs")()

    def has_same_prompt_files(self) -> bool:
        return _times(source_files(self.config.prompts.source)) == self.record("prompts")["files"]

    def rename_in_store(self, origin: str, pool: str) -> None:
        """So that its questions and its model's picks stay in use. Doing it twice changes nothing."""
        store, self.renamed_pool = self.run.store, pool
        with store.transaction():
            store.rows("UPDATE OR IGNORE questions SET origin = ? WHERE origin = ?", [origin, self._origin])
            store.rows("UPDATE OR IGNORE answers SET pool = ? WHERE pool = ?", [pool, self._pool])

    @cached_property
    def lineage(self) -> str:
        reward: list[object] = [self._section("reward"), self._pool, self.run.store.excluded()]
        if not self.config.reward.is_learned:
            reward = [self._scoring("reward"), self.config.reward.norm_samples]
        settings = self._section("ppo", "checkpoint_seconds", "trackers", "episodes")
        return digest(self._origin, reward, settings, self._section("lora"), self.config.precision)

    def _prompts_inputs(self) -> str:
        config, record = self.config, self.record("prompts")
        fit = (self._model("model"), config.sampling.max_tokens, config.sampling.template)
        wanted = max(config.eval.prompts, record["wanted"])
        return digest(self._section("prompts"), record["files"], fit, config.seed, wanted)

    def _warm_start_inputs(self) -> str:
        prompts = self.record("prompts")
        return digest(prompts.get("inputs"), prompts.get("train"), self._section("warm_start"))

    def _reward_inputs(self) -> str:
        limit = -1 if self.by_people else self.config.labels.total
        picks = self._pick_ids(IMPORTED) + self._pick_ids(self.renamed_pool, limit)
        encoder = self._model("reward.encoder")
        return digest(self._origin, self._section("reward"), encoder, self.config.precision, picks)

    def _eval_inputs(self) -> str:
        prompts = self.record("prompts")
        origin = digest(self.record("ppo").get("inputs"), prompts.get("held_out"))
        judge = self._pick_ids(origin) if self.by_people else self._scoring("labeler")
        return digest(origin, self._section("eval"), judge, prompts.get("references"))

    @cached_property
    def _origin(self) -> str:
        start = self._warm_start_inputs() if self.config.warm_start.epochs else self._model("model")
        train = self.record("prompts").get("train")
        return digest(start, self._section("sampling", "batch"), train, self.config.seed)

    @cached_property
    def _pool(self) -> str:
        return PEOPLE if self.by_people else digest(self._origin, self._scoring("labeler"))

    def _pick_ids(self, pool: str, limit: int = -1) -> list[int]:
        rows = self.run.store.rows("SELECT id FROM usable WHERE pool = ? ORDER BY id LIMIT ?", [pool, limit])
        return [id for (id,) in rows]

    def _section(self, section: str, *skipped: str) -> dict[str, Any]:
        parts = ((*key.partition("."), value) for key, value in self.written.items())
        return {name: value for first, _, name, value in parts if first == section and name not in skipped}

    def _model(self, key: str) -> list[str]:
        name, folder = self.written.get(key, ""), Path(self.now[key])
        is_local = folder.is_absolute() and folder.is_dir()
        return [name, _times(filter(Path.is_file, folder.iterdir()))] if is_local else [name]

    def _scoring(self, section: str) -> list[object]:
        settings = getattr(self.config, section)
        if settings.kind != "function":
            return [self._model(f"{section}.classifier"), settings.label, settings.with_prompt]
        place = Path(settings.function.rpartition(":")[0])
        stem = place.parent.joinpath(*place.name.split("."))
        files = [stem.with_suffix(".py"), stem / "__init__.py"] if place.is_absolute() else []
        text = "".join(file.read_text(encoding="latin-1") for file in files if file.is_file())
        return [self.written.get(f"{section}.function"), text]


def _times(paths: Iterable[Path]) -> str:
    return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(paths)])
