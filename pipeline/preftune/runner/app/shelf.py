"""A folder of runs: lists them, and starts a new one from what a page sends. No page names a path."""

__lazy_modules__ = ["preftune.lm.loading"]

import re
import threading
from pathlib import Path

from preftune.config import Prompts
from preftune.data.files import RUN_MARK
from preftune.data.prompt_sources import read_texts
from preftune.errors import PreftuneError
from preftune.lm.loading import adapter_base
from preftune.run.folder import RunFolder
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.run.recipes import Settings, read_config
from preftune.runner.app.controls import hosted
from preftune.runner.app.preview import QUESTIONS, keep_estimate
from preftune.runner.app.room import MADE_IN_APP, Room
from preftune.runner.app.worker import Worker
from preftune.runner.commands import estimate
from preftune.runner.steps import Runner
from preftune_ui.project import Listed, Order

RUN_NAME = re.compile(r"\w([\w .-]{0,38}\w)?")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
FEWEST_PROMPTS = 10
_STORY = {"labeler.kind": "human", "eval.prompts": 64, "eval.comparisons": 32}
KINDS: dict[str, tuple[str, Settings]] = {
    "An assistant that answers messages (SmolLM2 1.7B, 8 GiB of memory)": ("assistant", {}),
    "A quicker and weaker assistant (SmolLM2 360M)": (
        "assistant",
        {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    ),
    "A writer that continues a text (distilgpt2, quickest)": ("quickstart", _STORY),
}


class Shelf:
    kinds = tuple(KINDS)

    def __init__(self, folder: Path, worker: Worker, overrides: Settings) -> None:
        """`overrides` are for the runs that it starts."""
        self.folder, self.worker, self.overrides = folder, worker, overrides
        self._rooms: dict[str, Room] = {}
        self._lock = threading.RLock()

    def runs(self) -> list[Listed]:
        """Without opening them, which would upgrade an old one."""
        return [
            Listed(
                name, room.now().phase if (room := self._rooms.get(name)) else RunFolder(path).stored_phase
            )
            for name, path in self._paths().items()
        ]

    def room(self, name: str) -> Room | None:
        with self._lock:
            if name not in self._rooms and (path := self._paths().get(name)):
                self._rooms[name] = hosted(Run(path), self.worker)
            return self._rooms.get(name)

    def busy(self) -> str | None:
        return next(
            (name for name, room in list(self._rooms.items()) if self.worker.is_busy_with(room)), None
        )

    def start(self, order: Order) -> None:
        """A run that has no answers yet can be made again under its name."""
        recipe, settings = self._settings(order)
        with self._lock:
            if (room := self.room(order.name)) and not room.overview().is_untouched:
                raise PreftuneError(f"there is already a run called {order.name}: choose another name")
            run = Run.create(recipe, self.folder / order.name, settings)
            run.store.remember(MADE_IN_APP, "")
            self._rooms[order.name] = room = hosted(run, self.worker)
            self.worker.submit(room, _make_preview)

    def _paths(self) -> dict[str, Path]:
        return {path.parent.name: path.parent for path in sorted(self.folder.glob(f"[!.]*/{RUN_MARK}"))}

    def _settings(self, order: Order) -> tuple[str, Settings]:
        if not RUN_NAME.fullmatch(order.name):
            raise PreftuneError("a run's name has up to 40 letters, digits, spaces or . - _")
        if order.name not in self._paths() and (self.folder / order.name).exists():
            raise PreftuneError(f"the name {order.name} is taken: choose another")
        if order.kind not in KINDS or not order.taste.strip():
            raise PreftuneError("choose a kind of model, and describe your taste")
        recipe, settings = KINDS[order.kind]
        settings = read_config(recipe)[1] | settings | self.overrides
        taste = {"prompts.system" if recipe == "assistant" else "labeler.instruction": order.taste.strip()}
        model = {"model": _hub_model(order.model.strip())} if order.model.strip() else {}
        given = {"prompts.source": _prompts(order.prompts, order.column), "labels.total": order.answers}
        return recipe, settings | taste | model | given


def _make_preview(run: Run) -> None:
    with (runner := Runner(run)).working():
        runner.check_ahead(runner.prepare())
        runner.warm_start()
        runner.asker(Plan(run)).ask(QUESTIONS)
        keep_estimate(run, estimate(run))


def _hub_model(name: str) -> str:
    """A folder of that name would be loaded in its place, and an adapter can name any folder as its base."""
    if not HUB_NAME.fullmatch(name) or Path(name).exists() or adapter_base(name):
        raise PreftuneError("the model must be a whole model on the Hugging Face Hub, written OWNER/NAME")
    return name


def _prompts(path: Path, column: str) -> list[str]:
    texts = read_texts(Prompts(source=str(path), column=column.strip() or "prompt"))
    prompts = list(dict.fromkeys(text.prompt for text in texts if text.prompt.strip()))
    if len(prompts) < FEWEST_PROMPTS:
        raise PreftuneError(
            f"a run needs at least {FEWEST_PROMPTS} different prompts, and got {len(prompts)}"
        )
    return prompts
