"""Checks on π during training. None of them touches the final evaluation's prompts."""

import math
from statistics import fmean, pstdev

from preftune.compute.ranks import Shared
from preftune.compute.seeding import prompts_at, seeded
from preftune.labels.scorers import score_groups, win_shares
from preftune.run.folder import Run
from preftune.run.plan import Plan
from preftune.runner import models
from preftune.tuning.health import Verdict
from preftune.tuning.tuner import Tuner

REPLIES = 64
REFERENCE_DRAWS = 4  # every check meets the same ones, so their luck would not average out
CHECKS_A_RUN = 8
GAPS = (2, 25)  # the fewest and most iterations between two checks


class Checker:
    """Samples the validation prompts, and has a model labeler judge the replies against ρ's."""

    def __init__(self, run: Run, shared: Shared[Tuner]) -> None:
        self.shared, self.tuner, self.seed = shared, shared.local, run.config.seed
        split = run.prompts
        self.prompts = prompts_at(split.validation or split.train, 0, REPLIES, "check")
        self.gap = min(max(math.ceil(run.config.ppo.iterations / CHECKS_A_RUN), GAPS[0]), GAPS[1])
        self.judge = None if Plan(run).by_people else models.model_labeler(run)
        if not self.tuner.guard.reference_replies:  # then π is still ρ
            shared.call(_set_reference_replies, self._draw(REFERENCE_DRAWS))
        self.before = self._judged(self.tuner.guard.reference_replies)

    def check_if_due(self) -> None:
        tuner, verdict = self.tuner, None
        if tuner.iteration % self.gap and tuner.iteration < tuner.end:
            return
        replies = self._draw(1)
        if self.judge:
            rewards = score_groups(tuner.reward, self.prompts, replies)
            wins = win_shares(self._judged(replies), self.before)
            verdict = Verdict(fmean(wins), len(wins), fmean(reward for (reward,) in rewards), pstdev(wins))
        self.shared.call(_check, [reply for (reply,) in replies], verdict)

    def _draw(self, count: int) -> list[list[str]]:
        groups = self.tuner.sampler.draw(
            self.prompts, count, seeded(self.seed, "check", self.tuner.iteration)
        )
        return [[reply.text for reply in group] for group in groups]

    def _judged(self, replies: list[list[str]]) -> list[list[float]]:
        return score_groups(self.judge, self.prompts, replies) if self.judge else []


def hear_people(run: Run, shared: Shared[Tuner]) -> None:
    """Between rounds, some questions mix replies of ρ and π, so people's picks are also a verdict."""
    plan, history = Plan(run), shared.local.history
    if mixed := [pick for pick in plan.own_picks()[plan.progress()["own_labels"] :] if pick.marked]:
        win_rate = fmean(pick.marked_share for pick in mixed)
        shared.call(_hear, Verdict(win_rate, len(mixed), history[-1]["reward"]))


def _set_reference_replies(tuner: Tuner, replies: list[list[str]]) -> None:
    tuner.guard.reference_replies = replies


def _check(tuner: Tuner, replies: list[str], verdict: Verdict | None) -> None:
    tuner.guard.check(replies, verdict)


def _hear(tuner: Tuner, verdict: Verdict) -> None:
    tuner.guard.hear(verdict)
