"""`Run`: making a run, changing its settings, and opening it again."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from preftune.config import flatten
from preftune.console import say
from preftune.data.files import RUN_MARK, read_json
from preftune.errors import PreftuneError, explaining_storage
from preftune.labels.desk import Desk
from preftune.labels.functions import Function
from preftune.report.summary import describe_change
from preftune.results import Status, Version
from preftune.run import migration, paths, recipes
from preftune.run.folder import CONFIG, OUTPUTS, STATE, RunFolder
from preftune.run.objects import adopt, take_objects
from preftune.run.plan import Plan
from preftune.run.recipes import Settings
from preftune.run.state import FORMAT, Saved, State
from preftune.run.status import due_phase, pending, status
from preftune.run.versions import Versions

UNNAMED = "a dict"


class Run(RunFolder):
    desk: Desk | None = None  # of an app that already serves this run

    def __init__(self, folder: str | Path) -> None:
        """Open an existing run. One that an earlier release made is upgraded first."""
        super().__init__(folder)
        self.functions: dict[str, Function] = {}  # the callables that its settings stand for
        with explaining_storage(folder):
            if not self._open():
                raise PreftuneError(
                    f"{folder} is not a run: make one with `preftune init CONFIG --dir {folder}`"
                )
            self.reload()

    @classmethod
    def create(
        cls,
        config: str | Path | Mapping[str, Any],
        folder: str | Path,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """Make a run from a recipe, a TOML file or a dict, or change the settings of one that exists.

        Given the same `config` again, a run keeps its earlier overrides and edits, so that leaving
        one out does not retrain it. What has changed in the file since then is taken over.
        """
        run = cls.__new__(cls)
        RunFolder.__init__(run, folder)
        with explaining_storage(folder):
            run._configure(config, recipes.from_python(overrides or {}))
        return run

    def change(self, overrides: Mapping[str, Any]) -> None:
        """Change some settings, and keep the rest."""
        with explaining_storage(self.folder):
            functions = self.functions
            self._configure(self.folder / CONFIG, recipes.from_python(overrides))
            self.functions |= functions

    def status(self) -> Status:
        """Where the run stands, which stages are out of date, and why."""
        with explaining_storage(self.folder):
            self.reload()
            return status(Plan(self))

    def versions(self) -> list[Version]:
        """Every tuned model that the run has made and kept, oldest first."""
        with explaining_storage(self.folder):
            return Versions(self).describe()

    def prune(self, numbers: Iterable[int]) -> int:
        """Delete these versions for good. Returns the bytes that were freed."""
        with explaining_storage(self.folder), self.locked():
            return Versions(self).prune(numbers)

    def reload(self) -> None:
        """Another process, or another `Run`, may have changed the settings."""
        settings = self._saved_settings()
        paths.require_outside(settings, self.folder, OUTPUTS)
        self.config = recipes.build_config(settings)

    @property
    def saved(self) -> Saved:
        return Saved(settings=flatten(self.config.model_dump()), home=str(self.folder.resolve()))

    def settle_phase(self) -> None:
        """Once nothing is working on the run."""
        self.store_phase(due_phase(plan := Plan(self), pending(plan)))

    def write_settings(self, settings: Settings, out: Path, state: State) -> State:
        """Into the scratch folder `out`. Says what changes, and returns the state to commit with it."""
        before = self._saved_settings() if (self.folder / CONFIG).exists() else {}
        self.config = recipes.build_config(settings)
        recipes.write_config(self.config, out / CONFIG)
        for key, value in self.saved.settings.items():
            if before.get(key, value) != value:
                say(describe_change(key, before[key], value))
        return self._moved(state)

    def _open(self) -> bool:
        """Brings the folder up to date. False if it is no run."""
        self.recover()
        if not (self.folder / STATE).is_file():
            if not ((self.folder / CONFIG).is_file() and (self.folder / RUN_MARK).is_file()):
                return False
            migration.rebuild_state(self)
        if (version := self._format()) > FORMAT:
            raise PreftuneError(f"{self.folder} was made by a newer preftune: upgrade to open it")
        if version < FORMAT:
            migration.upgrade(self)
        return True

    def _format(self) -> int:
        try:
            state = read_json(self.folder / STATE)
        except PreftuneError as error:
            raise PreftuneError(f"{error}. If you delete it, a run rebuilds it from its versions") from None
        if not isinstance(state, dict) or not isinstance(state.get("preftune_format"), int):
            raise self._in_the_way(STATE)
        return state["preftune_format"]

    def _in_the_way(self, name: str) -> PreftuneError:
        return PreftuneError(
            f"{self.folder} is not a run, and its {name} is in the way: choose another folder"
        )

    def _saved_settings(self) -> Settings:
        settings = recipes.read_settings(self.folder / CONFIG)
        return Saved(settings=settings, home=self.state.home).at(self.folder)

    def _moved(self, state: State) -> State:
        """With its paths as they are from where the run now lies."""
        before, now = Path(state.home), self.folder.resolve()
        if (source := paths.moved(Path(state.source), before, now)).is_file():
            state = state.but(source=str(source))
        return state.but(home=str(now), given=paths.relocated(state.given, before, now))

    def _configure(self, config: str | Path | Mapping[str, Any], overrides: Settings) -> None:
        is_new = not self._open()
        if isinstance(config, Mapping):
            source, given = UNNAMED, recipes.from_python(config)
        else:
            source, given = recipes.read_config(config)
        overrides = take_objects(given) | take_objects(overrides) | overrides
        if is_new and (taken := [name for name in OUTPUTS if (self.folder / name).exists()]):
            raise self._in_the_way(taken[0])
        state = State(home=str(self.folder.resolve())) if is_new else self._moved(self.state)
        saved = self._saved_settings() if (self.folder / CONFIG).exists() else {}
        settings = (_merged(saved, state, source, given) if saved else given) | overrides
        settings, self.functions, files = adopt(settings, self.folder, state.left)
        paths.require_outside(settings, self.folder, OUTPUTS)
        recipes.build_config(settings)

        self.folder.mkdir(parents=True, exist_ok=True)
        with self.locked():
            with self.scratch() as out:
                for name, text in files.items():
                    (out / name).parent.mkdir(exist_ok=True)
                    (out / name).write_text(text, encoding="utf-8")
                state = self.write_settings(settings, out, state if is_new else self.state)
                if source != str((self.folder / CONFIG).resolve()):
                    state = state.but(source=source, given=given)
                self.commit(state, {} if is_new else None)
            if is_new:  # a store may have been put there
                self.store.assume_instruction(self.config.labeler.wording)
            self.settle_phase()


def _merged(saved: Settings, state: State, source: str, given: Settings) -> Settings:
    """The saved settings with the edits to their source, or else the settings of another source."""
    if not state.source:  # it was lost with state.json
        return saved
    if source in recipes.recipe_names():  # a release's changes to a recipe must not retrain old runs
        return saved if source == state.source else given
    before = state.given
    if Path(source).is_absolute() and Path(state.source).is_absolute():
        places = Path(state.source).parent, Path(source).parent
        saved, before = paths.relocated(saved, *places), paths.relocated(before, *places)
    if Path(source).name != Path(state.source).name and before != given:
        return given
    before, now = recipes.DEFAULTS | before, recipes.DEFAULTS | given
    return saved | {key: value for key, value in now.items() if value != before.get(key)}
