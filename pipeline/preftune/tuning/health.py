"""Notices a run that is going wrong: from its batches, and from the labeler's verdicts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import NamedTuple

from preftune.labels.store import Pick
from preftune.report.intervals import grouped_interval
from preftune.report.text_stats import TextStats, text_stats

WINDOW = 32  # the fewest replies to judge by
PATIENCE = 3  # batches in a row with a symptom before training stops
FAILED_CHECKS = 2  # and checks in a row
SHRUNK_TO = 0.25
NOTHING = 0.5  # words in the mean reply
DIVERSITY_FALLEN_TO = 0.35
LOOPING_RISE = 0.3
ONE_ANSWER_RISE = 0.5
LEAST_SPREAD = 0.35  # or a few replies would sway a labeler that mostly ties
FALSE_ALARMS = 0.002  # the chance allowed to the first verdict; later ones get less, so the sum is bounded
STRETCH = 8  # the most verdicts in a row that are pooled
CLEAR_LEAD = 2  # standard errors


class Verdict(NamedTuple):
    """The labeler's, on π against ρ."""

    share: float  # of the comparisons that went to π; 0.5 is level
    comparisons: int
    reward: float  # of π's replies, where ρ's get 0
    spread: float = 0.5  # the standard deviation of one comparison

    @property
    def lead(self) -> float:
        """Over an even share, in standard errors."""
        return (self.share - 0.5) * math.sqrt(self.comparisons) / max(self.spread, LEAST_SPREAD)

    def under(self, share: float, comparisons: int) -> float:
        """How far it is under an earlier share, in standard errors of the difference."""
        mean = (share + self.share) / 2
        variance = min(max(mean * (1 - mean), 0.05), max(self.spread, LEAST_SPREAD) ** 2)
        return (share - self.share) / math.sqrt(variance * (1 / comparisons + 1 / self.comparisons))


@dataclass
class Health:
    kl_limit: float = math.inf
    first: list[str] = field(default_factory=list)
    latest: list[str] = field(default_factory=list)
    batch_symptom: str | None = None
    bad_batches: int = 0
    check_symptom: str | None = None
    bad_checks: int = 0
    may_shrink: bool = False  # the labeler has shown a liking for the shorter replies
    passed: list[tuple[float, int]] = field(default_factory=list)  # earlier verdicts' shares and sizes
    verdicts: int = 0

    @property
    def symptom(self) -> str | None:
        return self.batch_symptom or self.check_symptom

    @property
    def has_collapsed(self) -> bool:
        return self.bad_batches >= PATIENCE or self.bad_checks >= FAILED_CHECKS

    @property
    def wants_verdict(self) -> bool:
        """The replies have just shrunk, and only the labeler can say whether that is bad."""
        return self.bad_batches == 1 and self._has_shrunk(text_stats(self.first), text_stats(self.latest))

    def observe(self, replies: list[str], kl: float = 0) -> None:
        """A training batch."""
        self.latest = (self.latest + replies)[-max(WINDOW, len(replies)) :]
        if len(self.first) < WINDOW:
            self.first = self.latest
        self.batch_symptom = self._text_symptom(self.first, self.latest)
        if kl > self.kl_limit:
            self.batch_symptom = f"the KL ran away, to {kl:.0f} nats against a limit of {self.kl_limit:g}"
        self.bad_batches = self.bad_batches + 1 if self.batch_symptom else 0

    def check(self, before: list[str], now: list[str], verdict: Verdict | None) -> bool:
        """ρ's and π's replies to the validation prompts. Returns whether π is as good as any so far."""
        if verdict:
            was_shrinking, self.may_shrink = self.wants_verdict, verdict.lead > CLEAR_LEAD
            if was_shrinking and not self._text_symptom(self.first, self.latest):
                self.batch_symptom, self.bad_batches = None, 0
        fall, is_good = self.hear(verdict) if verdict else (None, True)
        self.check_symptom = self._text_symptom(before, now) or fall
        self.bad_checks = self.bad_checks + 1 if self.check_symptom else 0
        return is_good and not self.symptom

    def hear(self, verdict: Verdict) -> tuple[str | None, bool]:
        """The symptom that the verdict shows, if any, and whether it is as good as those before."""
        self.verdicts += 1
        alarm = NormalDist().inv_cdf(1 - FALSE_ALARMS / self.verdicts**1.5)
        shortfall, level = max(
            ((verdict.under(*part), part[0]) for part in self._stretches()), default=(0, 0.5)
        )
        if max(shortfall, -verdict.lead) < alarm:
            self.passed.append((verdict.share, verdict.comparisons))
            return None, verdict.share >= 0.5 and shortfall <= 1
        fall = f"the labeler's choice of the tuned model fell from {level:.0%} to {verdict.share:.0%}"
        exploited = f"the reward rose to {verdict.reward:+.1f} while {fall}"
        return f"{exploited}: it is exploited, or has the wrong sign" if verdict.reward > 0 else fall, False

    def recover(self) -> None:
        self.batch_symptom = self.check_symptom = None
        self.bad_batches = self.bad_checks = 0

    def _stretches(self) -> Iterator[tuple[float, int]]:
        """The pooled share and size of each run of earlier verdicts."""
        for start in range(len(self.passed)):
            won, size = 0.0, 0
            for share, comparisons in self.passed[start : start + STRETCH]:
                won, size = won + share * comparisons, size + comparisons
                yield won / size, size

    def _has_shrunk(self, first: TextStats, now: TextStats) -> bool:
        return now.words < SHRUNK_TO * first.words and (not self.may_shrink or now.words < NOTHING)

    def _text_symptom(self, earlier: list[str], later: list[str]) -> str | None:
        first, now = text_stats(earlier), text_stats(later)
        if self._has_shrunk(first, now):
            return f"replies shrank from {first.words:.1f} words to {now.words:.1f}"
        if now.repetition > first.repetition + LOOPING_RISE:
            return f"replies loop: repeated n-grams rose from {first.repetition:.0%} to {now.repetition:.0%}"
        if now.commonest > first.commonest + ONE_ANSWER_RISE:
            return f"{now.commonest:.0%} of the replies are one fixed answer"
        if 0 < now.diversity < DIVERSITY_FALLEN_TO * first.diversity:  # single words have no 2-grams
            return (
                f"replies grew alike: distinct 2-grams fell from {first.diversity:.0%} to {now.diversity:.0%}"
            )
        return None


def prefer_shorter(picks: Sequence[Pick]) -> bool:
    """Whether the winners are clearly more often shorter than their rivals than longer."""

    def shorter_share(pick: Pick) -> float:
        lengths = list(map(len, pick.candidates))
        winner = lengths.pop(pick.best)
        return fmean((winner < other) + (winner == other) / 2 for other in lengths)

    return bool(picks) and grouped_interval([*map(shorter_share, picks)], [p.prompt for p in picks])[0] > 0.5
