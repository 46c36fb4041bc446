"""Two models' replies to the same prompts, and a labeler's verdict on them."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from preftune.compute.seeding import prompts_at, seeded
from preftune.config import Config
from preftune.labels.scorers import Scorer, score_groups, win_shares
from preftune.labels.store import Pick, Question, Rejection, Store
from preftune.lm.asking import can_be_shown, cut_off, first_questions
from preftune.lm.sampling import Reply, Sampler
from preftune.report.intervals import grouped_interval
from preftune.results import Comparison

Texts = list[list[str]]


class Side(NamedTuple):
    """One model's replies to each prompt."""

    first_draws: list[list[Reply]]
    texts: Texts  # as a user gets them: drawn again if they had no place to cut


class Contest(NamedTuple):
    """Its verdicts are the share of the wins that go to `ours`."""

    config: Config
    prompts: list[str]
    ours: Sampler
    theirs: Sampler

    def ask(self, store: Store, origin: str, count: int) -> None:
        """Add at least 1 and at most `count` blind comparisons, each with one reply of each model."""
        questions = first_questions(self._pairs, store.next_position(origin), count)
        store.add_questions(origin, "compare", questions)

    def draw(self) -> tuple[Side, Side]:
        return self._draw(self.ours, "policy"), self._draw(self.theirs, "reference")

    def judged_by(self, judge: Scorer, ours: Texts, theirs: Texts) -> Comparison:
        wins = win_shares(score_groups(judge, self.prompts, ours), score_groups(judge, self.prompts, theirs))
        return _comparison(wins, self.prompts, self.config.labeler.name)

    def _pairs(self, start: int, count: int) -> list[Question]:
        name = self.config.seed, "compare"
        chosen, generator = prompts_at(self.prompts, start, count, name), seeded(*name, start)
        sides = [sampler.draw_complete(chosen, 1, generator) for sampler in (self.theirs, self.ours)]
        return [
            Question(position, prompt, [reply.text for reply in pair], marked=[1], cut=cut_off(pair))
            for position, (prompt, theirs, ours) in enumerate(zip(chosen, *sides, strict=True), start)
            if can_be_shown(pair := theirs + ours)
        ]

    def _draw(self, sampler: Sampler, name: str) -> Side:
        generator = seeded(self.config.seed, "eval", name)
        first_draws = sampler.draw(self.prompts, self.config.eval.samples, generator)
        final = sampler.redraw_incomplete(self.prompts, first_draws, generator)
        return Side(first_draws, [[reply.text for reply in group] for group in final])


def judged_by_people(answers: Sequence[Pick | Rejection]) -> Comparison:
    """From their answers to the questions of `Contest.ask`. With none, nothing is known."""
    if not answers:
        return Comparison(win_rate=0.5, win_rate_ci=(0, 1), judge="nobody", judged=0)
    wins = [answer.marked_share if isinstance(answer, Pick) else 0.5 for answer in answers]
    all_bad = sum(isinstance(answer, Rejection) for answer in answers)
    return _comparison(wins, [answer.prompt for answer in answers], "people").but(all_bad=all_bad)


def _comparison(wins: list[float], prompts: list[str], judge: str) -> Comparison:
    interval = grouped_interval(wins, prompts)
    return Comparison(win_rate=fmean(wins), win_rate_ci=interval, judge=judge, judged=len(wins))
