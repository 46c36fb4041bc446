"""Keeps the last good weights of a run, and goes back to them when it goes wrong."""

from dataclasses import asdict
from typing import Any

from torch import Tensor

from preftune.compute.optimizer import MasterAdam
from preftune.tuning.health import Health, Verdict

SAVED = ("episodes", "healthy", "approved", "problems", "checks", "reference_replies")


class Guard:
    def __init__(self, optimizer: MasterAdam, untuned: list[Tensor], kl_limit: float) -> None:
        """`untuned` are ρ's values of the optimiser's first weights, which are the policy's."""
        self.optimizer, self.untuned, self.health = optimizer, untuned, Health(kl_limit)
        self.episodes = 0  # that the current weights have learned from
        self.healthy: dict[str, Any] | None = None  # passed the last check
        self.approved: dict[str, Any] | None = None  # passed people's last verdict
        self.problems: list[str] = []
        self.checks: list[dict[str, float]] = []
        self.reference_replies: list[list[str]] = []  # for each validation prompt

    def check(self, replies: list[str], verdict: Verdict | None) -> None:
        if verdict:
            self._note("win_rate", verdict)
        if self.health.check([group[0] for group in self.reference_replies], replies, verdict):
            self.healthy = self._snapshot()

    def hear(self, verdict: Verdict) -> None:
        """People judge a policy only after its round has ended."""
        self._note("pick_share", verdict)  # of questions with two replies of each model: not a win rate
        symptom, is_good = self.health.hear(verdict)
        if symptom:
            self.healthy = self.approved
            self._go_back(symptom)
        elif is_good:
            self.approved = self._snapshot()

    def trust(self) -> None:
        """Takes the current weights as the ones to go back to."""
        self.healthy = self._snapshot()

    def settle(self) -> None:
        """At the end of a round."""
        if self.health.symptom:
            self._go_back(self.health.symptom)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SAVED} | {"health": asdict(self.health)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state["health"].pop("best_win_rate", None)  # in a checkpoint of format 1
        vars(self).update({name: state[name] for name in SAVED}, health=Health(**state["health"]))

    def _note(self, measure: str, verdict: Verdict) -> None:
        figures = {measure: verdict.share, "comparisons": verdict.comparisons, "reward": verdict.reward}
        self.checks.append({"episodes": self.episodes} | figures)

    def _snapshot(self) -> dict[str, Any]:
        weights = self.optimizer.weights[: len(self.untuned)]
        return {"episodes": self.episodes, "weights": [w.detach().to("cpu", copy=True) for w in weights]}

    def _go_back(self, symptom: str) -> None:
        kept = self.healthy or {"episodes": 0, "weights": self.untuned}
        to = (
            f"the last healthy model, from episode {kept['episodes']}"
            if self.healthy
            else "the untuned model"
        )
        self.problems.append(f"At episode {self.episodes}, {symptom}. Training went back to {to}.")
        self.episodes = kept["episodes"]
        self.optimizer.move_towards(kept["weights"], 1)
        self.optimizer.forget_momentum()
        self.health.recover()
