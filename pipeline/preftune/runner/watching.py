"""What the app's Run and Playground tabs show. Another process may be changing the run meanwhile."""

import json
import threading

from preftune.lm.sampling import Sampler
from preftune.report.plots import training_curves
from preftune.report.summary import describe_status
from preftune.run.folder import RunFolder
from preftune.run.opening import Run
from preftune.runner.trying import Bench
from preftune_ui.project import Attempt


class Watcher:
    def __init__(self, run: Run) -> None:
        self.folder, self.functions = run.folder, run.functions
        self._curves: tuple[list[str], str | None] = ([], None)
        self._bench: tuple[object, Bench] = (None, Bench(run))
        self._drawing, self._sampling = threading.Lock(), threading.Lock()

    def status(self) -> str:
        return "\n".join(describe_status(Run(self.folder).status()))

    def activity(self) -> str:
        phase = RunFolder(self.folder).stored_phase
        return "The model is learning from your answers." if phase and phase.name == "training" else ""

    def curves(self) -> str | None:
        path = self.folder / "metrics.jsonl"
        lines = path.read_text("utf-8").split("\n")[:-1] if path.exists() else []  # whole lines only
        with self._drawing:
            if lines != self._curves[0]:
                history, target = list(map(json.loads, lines)), Run(self.folder).config.ppo.target
                self._curves = lines, training_curves(history, target) if history else None
            return self._curves[1]

    def try_prompt(self, prompt: str) -> tuple[Attempt, Attempt | None]:
        run = Run(self.folder)
        run.functions, records = self.functions, run.state.records
        reward, policy = records.reward, records.ppo
        with self._sampling:
            if self._bench[0] != (version := (run.config, reward, policy)):
                self._bench = version, Bench(run)
            bench = self._bench[1]

            def attempt(sampler: Sampler) -> Attempt:
                ((reply,),) = groups = bench.replies(sampler, [prompt], 1)
                can_score = reward or not run.config.reward.is_learned
                return Attempt(reply, bench.scores([prompt], groups)[0][0] if can_score else None)

            return attempt(bench.reference), attempt(bench.policy) if policy else None
