"""One run, as the app's pages see it. Their threads never share the `Run` that is being worked on."""

__lazy_modules__ = ["preftune.report.plots", "preftune.runner.app.playground"]

import json
import threading
from pathlib import Path

from preftune.config import Config
from preftune.data.splitting import text_key
from preftune.digest import digest
from preftune.labels.desk import Desk, Showing
from preftune.labels.store import Store
from preftune.labels.team import add_known_questions
from preftune.report.plots import training_curves
from preftune.report.verdict import verdict
from preftune.results import Evaluation
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.run.status import outdated
from preftune.runner.app.playground import PLAYGROUND
from preftune.runner.app.preview import read_preview
from preftune.runner.picks import export_picks, export_questions, import_picks
from preftune_ui.project import Controls, Now, Outcome, Overview, Trial

MADE_IN_APP = "made in the app"


def make_desk(run: Run) -> Desk:
    config, store = run.config, Store(run.store.path)
    known = (
        add_known_questions(store, Path(config.labels.known_answers)) if config.labels.known_answers else None
    )
    return Desk(store, None, config.app.hold_minutes * 60, known, config.labels.known_share)


class Room:
    def __init__(self, run: Run, desk: Desk) -> None:
        self.run, self.desk, self.folder, self.name = run, desk, run.folder, run.folder.resolve().name
        self.id = digest("page", desk.store.run_id())
        self.controls: Controls | None = None
        self._curves: tuple[list[str], str | None] = ([], None)
        self._drawing = threading.Lock()

    @property
    def config(self) -> Config:
        return self.run.config

    def now(self) -> Now:
        is_working = bool(self.controls and self.controls.is_busy()) or self.run.is_locked()
        phase = self.run.stored_phase or self.open().status().phase
        if halt := self.desk.store.halt_reason():
            phase = phase.but(name="halted", reason=halt)
        return Now(phase if is_working else phase.but(step=None), is_working)

    def overview(self) -> Overview:
        """While the run is at work, its records say little and cost time."""
        run = self.open()
        if self.now().is_working:
            return Overview(run.versions())
        versions, is_ours = run.versions(), run.store.recall(MADE_IN_APP) is not None
        is_untouched = is_ours and not versions and not run.store.has_answers()
        preview = read_preview(run) if is_untouched else None
        return Overview(versions, run.status(), _outcome(run), preview, is_untouched)

    def curves(self) -> str | None:
        path = self.folder / "metrics.jsonl"
        lines = path.read_text("utf-8").split("\n")[:-1] if path.exists() else []  # whole lines only
        with self._drawing:
            if lines != self._curves[0]:
                history = list(map(json.loads, lines))
                self._curves = lines, training_curves(history, self.config.ppo.target) if history else None
            return self._curves[1]

    def try_prompt(self, prompt: str) -> Trial:
        return PLAYGROUND.try_prompt(self.open(), prompt)

    def is_trimmed(self, showing: Showing) -> bool:
        return showing.text_key not in (None, text_key(showing.prompt, self.config.prompts))

    def export(self, path: Path, questions: bool) -> None:
        (export_questions if questions else export_picks)(self.open(), path)

    def take_in(self, path: Path) -> str:
        reading = import_picks(self.open(), path)
        return "; ".join([f"Kept {len(reading.entries)} answers", *reading.describe_dropped()])

    def follow_answers(self) -> None:
        """After a change to them. A run at work settles its own phase."""
        if not self.now().is_working:
            self.open().settle_phase()
            self.offer_questions()

    def offer_questions(self) -> None:
        """Those that are already sampled need no model, so people need not wait for one."""
        plan = Plan(self.open())
        is_due = plan.by_people and not outdated(plan, "prompts") and plan.missing_labels()
        self.desk.task = plan.labeling if is_due else None

    def open(self) -> Run:
        run = Run(self.folder)
        run.functions = self.run.functions
        return run


def _outcome(run: Run) -> Outcome | None:
    records = run.state.records
    if not (records.eval and records.ppo and records.prompts) or run.damaged(records.eval.files):
        return None
    tuning, result = records.ppo, run.read("eval.json", Evaluation)
    said = verdict(run.config, records.prompts.result.chat, tuning.course.reward, tuning.result, result)
    return Outcome(tuning.version, said, result.samples, tuning.result.problems)
