"""The work that is left in each stage, in seconds at a measured pace."""

import math

from preftune.config import CANDIDATES
from preftune.run.needs import Stage
from preftune.run.plan import Plan
from preftune.run.teaching import milestones
from preftune.runner.estimate.pace import BACKWARD, Pace
from preftune.stages.sample import CHUNK
from preftune.tuning.checks import JUDGED, UNJUDGED, check_gap

FITTING_SECONDS = 0.02  # of the head and its cross-validation, for each pick
WRITTEN_SHARE = 0.3  # of people's answers, as a guess


class Times:
    def __init__(self, plan: Plan, pace: Pace) -> None:
        self.plan, self.config, self.pace = plan, plan.config, pace
        self.rounds = plan.rounds[plan.rounds_done :] or [plan.next_round or plan.rounds[-1]]
        self.answers = answers_left(plan)

    def of(self, stage: Stage) -> float:
        return getattr(self, f"_{stage}")()

    def _warm_start(self) -> float:
        config, plan, pace = self.config, self.plan, self.pace
        split, share = plan.run.prompts, 1 if config.warm_start.picks else WRITTEN_SHARE
        known = len(plan.teaching.keys) + len(split.references.keys() & split.train)
        answers, seconds = config.labels.total - self.answers, 0.0
        ahead = [count - answers for count in milestones(config) if count > answers and plan.by_people]
        for more in ahead or [0]:
            examples = config.warm_start.epochs * min(known + share * more, config.warm_start.examples)
            seconds += 2 * pace.load + pace.reading(examples, 1) + pace.learning(examples, 1)
        return seconds

    def _sample(self) -> float:
        missing = max(0, self.answers - len(self.plan.store.open_questions(self.plan.origin, self.answers)))
        chunks = max(1, math.ceil(missing / CHUNK))
        return len(self.rounds) * self.pace.load + chunks * self.pace.drawing_complete(
            missing / chunks, CANDIDATES
        )

    def _label(self) -> float:
        return self.pace.judge_load + CANDIDATES * self.answers * self.pace.judging

    def _reward(self) -> float:
        settings, pace, seconds = self.config.reward, self.pace, 0.0
        for this in self.rounds:
            picks = max(this.labels, len(self.plan.picks))
            passes = float(settings.kind != "full")
            passes += settings.tunes_trunk(picks) * settings.epochs * (1 + BACKWARD)
            replies = picks * (CANDIDATES * passes + 2 * settings.relevance) + settings.norm_samples
            seconds += pace.drawing(settings.norm_samples / CANDIDATES, CANDIDATES)
            seconds += pace.load + pace.reward_load + replies * pace.scoring + picks * FITTING_SECONDS
        return seconds

    def _ppo(self) -> float:
        ppo, plan, pace = self.config.ppo, self.plan, self.pace
        begun = plan.resumable or plan.progress
        iterations = self.rounds[-1].end - (begun.course.end if begun else 0)
        shape = ppo.batch // ppo.samples_per_prompt, ppo.samples_per_prompt
        microbatches = math.ceil(shape[0] / pace.groups_a_pass)
        kept = (ppo.minibatches == 1) / microbatches  # of the first epoch's passes
        trained = (1 + ppo.epochs - kept) * pace.reading(*shape) + ppo.epochs * pace.learning(*shape)
        iteration = pace.drawing(*shape) + ppo.batch * pace.scoring + pace.reading(*shape)
        iteration += trained * (2 if ppo.critic == "separate" else 1)

        replies, draws = UNJUDGED if plan.by_people else JUDGED
        checks = len(self.rounds) if plan.by_people else math.ceil(iterations / check_gap(ppo))
        check = pace.drawing(replies, 1) + replies * (pace.judging + pace.scoring * (not plan.by_people))
        start = 0 if begun else pace.drawing(replies, draws) + replies * draws * pace.judging
        if not self.config.reward.is_learned:
            samples = self.config.reward.norm_samples
            start += pace.drawing(samples / CANDIDATES, CANDIDATES) + samples * pace.scoring
        return (
            len(self.rounds) * (2 * pace.load + pace.reward_load)
            + start
            + iterations * iteration
            + checks * check
        )

    def _eval(self) -> float:
        config, pace = self.config, self.pace
        shape = min(config.eval.prompts, len(self.plan.run.prompts.held_out)), config.eval.samples
        a_side = pace.load + pace.drawing_complete(*shape) + pace.reading(*shape)
        a_side += math.prod(shape) * pace.judging
        a_side += pace.drawing_complete(config.eval.comparisons, 1) * self.plan.by_people
        return 2 * a_side + pace.drawing(shape[0], 1) * (
            config.serving_temperature != config.sampling.temperature
        )


def answers_left(plan: Plan) -> int:
    """Over all rounds."""
    later = plan.config.labels.total - plan.labels_wanted if plan.labels_wanted else 0
    return plan.missing_labels() + later
