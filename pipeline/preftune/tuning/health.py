"""Notices a run that is going wrong: from its batches, and from the labeler's verdicts."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from preftune.report.text_stats import TextStats, text_stats

WINDOW = 32  # the fewest replies to judge by
PATIENCE = 3  # batches in a row with a symptom before training stops
FAILED_CHECKS = 2  # and checks in a row
SHRUNK_TO = 0.25
DIVERSITY_FALLEN_TO = 0.35
LOOPING_RISE = 0.3
ONE_ANSWER_RISE = 0.5
LEAST_SPREAD = 0.35  # or a few replies would sway a labeler that mostly ties
ALARM_ERRORS = 2.5  # standard errors under an even win rate, or under the best so far


class Verdict(NamedTuple):
    """The labeler's, on π against ρ."""

    win_rate: float
    comparisons: int
    reward: float  # of π's replies, where ρ's get 0
    spread: float = 0.5  # the standard deviation of one comparison


@dataclass
class Health:
    kl_limit: float = math.inf
    first: list[str] = field(default_factory=list)
    latest: list[str] = field(default_factory=list)
    batch_symptom: str | None = None
    bad_batches: int = 0
    check_symptom: str | None = None
    bad_checks: int = 0
    best_win_rate: float = 0.5

    @property
    def symptom(self) -> str | None:
        return self.batch_symptom or self.check_symptom

    @property
    def has_collapsed(self) -> bool:
        return self.bad_batches >= PATIENCE or self.bad_checks >= FAILED_CHECKS

    def observe(self, replies: list[str], kl: float = 0) -> None:
        """A training batch."""
        self.latest = (self.latest + replies)[-max(WINDOW, len(replies)) :]
        if len(self.first) < WINDOW:
            self.first = self.latest
        self.batch_symptom = _text_symptom(text_stats(self.first), text_stats(self.latest))
        if kl > self.kl_limit:
            self.batch_symptom = f"the KL ran away, to {kl:.0f} nats against a limit of {self.kl_limit:g}"
        self.bad_batches = self.bad_batches + 1 if self.batch_symptom else 0

    def check(self, before: list[str], now: list[str], verdict: Verdict | None) -> bool:
        """ρ's and π's replies to the validation prompts. Returns whether π is as good as any so far."""
        self.check_symptom = _text_symptom(text_stats(before), text_stats(now))
        self.check_symptom = self.check_symptom or (self.verdict_symptom(verdict) if verdict else None)
        self.bad_checks = self.bad_checks + 1 if self.check_symptom else 0
        return not self.symptom and (verdict is None or self.accept(verdict))

    def verdict_symptom(self, verdict: Verdict) -> str | None:
        below_even = (
            (0.5 - verdict.win_rate) * math.sqrt(verdict.comparisons) / max(verdict.spread, LEAST_SPREAD)
        )
        if max(self._shortfall(verdict), below_even) < ALARM_ERRORS:
            return None
        fall = f"the labeler's win rate fell from {self.best_win_rate:.0%} to {verdict.win_rate:.0%}"
        if verdict.reward <= 0:
            return fall
        return (
            f"the reward rose to {verdict.reward:+.1f} while {fall}: it is exploited, or has the wrong sign"
        )

    def accept(self, verdict: Verdict) -> bool:
        is_good = verdict.win_rate >= 0.5 and self._shortfall(verdict) <= 1
        self.best_win_rate = max(self.best_win_rate, verdict.win_rate)
        return is_good

    def recover(self) -> None:
        self.batch_symptom = self.check_symptom = None
        self.bad_batches = self.bad_checks = 0

    def _shortfall(self, verdict: Verdict) -> float:
        """In standard errors of the difference between two win rates."""
        mean = (self.best_win_rate + verdict.win_rate) / 2
        error = math.sqrt(2 * max(mean * (1 - mean), 0.05) / verdict.comparisons)
        return (self.best_win_rate - verdict.win_rate) / error


def _text_symptom(first: TextStats, now: TextStats) -> str | None:
    if now.words < SHRUNK_TO * first.words:
        return f"replies shrank from {first.words:.1f} words to {now.words:.1f}"
    if now.repetition > first.repetition + LOOPING_RISE:
        return f"replies loop: repeated n-grams rose from {first.repetition:.0%} to {now.repetition:.0%}"
    if now.commonest > first.commonest + ONE_ANSWER_RISE:
        return f"{now.commonest:.0%} of the replies are one fixed answer"
    if now.diversity < DIVERSITY_FALLEN_TO * first.diversity:
        return f"replies grew alike: distinct 2-grams fell from {first.diversity:.0%} to {now.diversity:.0%}"
    return None
