"""Samples a run's models for the app. Another thread or process may be changing the run meanwhile."""

import threading

from preftune.lm.sampling import Sampler
from preftune.run.opening import Run
from preftune.runner.trying import Bench
from preftune_ui.project import Attempt, Trial


class Playground:
    def __init__(self) -> None:
        self._loaded: tuple[object, Bench] | None = None
        self._sampling = threading.Lock()

    def try_prompt(self, run: Run, prompt: str) -> Trial:
        reward, policy = run.state.records.reward, run.state.records.ppo
        can_score = reward or not run.config.reward.is_learned
        version = run.folder, run.config, reward, policy
        with self._sampling:
            if not self._loaded or self._loaded[0] != version:
                self._loaded = version, Bench(run)
            bench = self._loaded[1]

            def attempt(sampler: Sampler) -> Attempt:
                ((reply,),) = groups = bench.replies(sampler, [prompt], 1)
                return Attempt(reply, bench.scores([prompt], groups)[0][0] if can_score else None)

            untuned, tuned = attempt(bench.reference), attempt(bench.policy) if policy else None
            return Trial(untuned, tuned, bool(bench.fitter.fit([prompt]).trimmed))


PLAYGROUND = Playground()  # one for all runs, so that only one run's models stay in memory
