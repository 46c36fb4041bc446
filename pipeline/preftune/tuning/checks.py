"""Checks on π during training. None of them touches the final evaluation's prompts."""

import math
from statistics import fmean, pstdev
from typing import NamedTuple

from preftune.compute.ranks import Shared
from preftune.compute.seeding import prompts_at, seeded
from preftune.config import PPO
from preftune.labels.scorers import Scorer, score_groups, win_shares
from preftune.tuning.health import Verdict
from preftune.tuning.tuner import Tuner

CHECKS_A_RUN = 8
GAPS = (2, 25)  # the fewest and most iterations between two checks


class Effort(NamedTuple):
    replies: int
    reference_draws: int  # every check meets the same ones, so their luck would not average out


JUDGED, UNJUDGED = Effort(64, 4), Effort(32, 1)  # with no judge, a check only reads text statistics


def check_gap(settings: PPO) -> int:
    return min(max(math.ceil(settings.iterations / CHECKS_A_RUN), GAPS[0]), GAPS[1])


class Checker:
    """Samples the validation prompts, and has a model labeler judge the replies against ρ's."""

    def __init__(self, shared: Shared[Tuner], prompts: list[str], judge: Scorer | None) -> None:
        self.shared, self.tuner, self.judge = shared, shared.local, judge
        effort = JUDGED if judge else UNJUDGED
        self.prompts = prompts_at(prompts, 0, effort.replies, "check")
        self.gap = check_gap(self.tuner.settings)
        if not self.tuner.guard.reference_replies:  # then π is still ρ
            shared.call(_set_reference_replies, self._draw(effort.reference_draws))
        self.before = self._judged(self.tuner.guard.reference_replies)

    def check_if_due(self) -> None:
        tuner, verdict = self.tuner, None
        is_urgent = self.judge and tuner.guard.health.wants_verdict
        if tuner.iteration % self.gap and tuner.iteration < tuner.end and not is_urgent:
            return
        if not self.judge and tuner.iteration < tuner.end:  # the latest batches show as much, for nothing
            self.shared.call(_check, tuner.guard.health.latest, None)
            return
        replies = self._draw(1)
        if self.judge:
            rewards = score_groups(tuner.reward, self.prompts, replies)
            wins = win_shares(self._judged(replies), self.before)
            mean_reward = fmean(reward for (reward,) in rewards)
            verdict = Verdict(fmean(wins), len(wins), mean_reward, pstdev(wins))
        self.shared.call(_check, [reply for (reply,) in replies], verdict)

    def _draw(self, count: int) -> list[list[str]]:
        generator = seeded(self.tuner.seed, "check", self.tuner.iteration)
        groups = self.tuner.sampler.draw(self.prompts, count, generator)
        return [[reply.text for reply in group] for group in groups]

    def _judged(self, replies: list[list[str]]) -> list[list[float]]:
        return score_groups(self.judge, self.prompts, replies) if self.judge else []


def _set_reference_replies(tuner: Tuner, replies: list[list[str]]) -> None:
    tuner.guard.reference_replies = replies


def _check(tuner: Tuner, replies: list[str], verdict: Verdict | None) -> None:
    tuner.guard.check(replies, verdict)
