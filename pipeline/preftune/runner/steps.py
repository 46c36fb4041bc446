"""The runner: it sees whether a stage is due, hands it its inputs, and stores its result."""

__lazy_modules__ = [  # people who answer questions that are already sampled need no model
    *("preftune.compute.device", "preftune.lm.contest", "preftune.lm.framing", "preftune.lm.sampling"),
    *("preftune.reward.classifier", "preftune.runner.foresight", "preftune.runner.keeping"),
    *("preftune.runner.models", "preftune.runner.tuning", "preftune.runner.warming"),
    *(
        "preftune.stages.evaluate",
        "preftune.stages.prompts",
        "preftune.stages.reward",
        "preftune.stages.sample",
    ),
]

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial

from preftune.compute.device import placement
from preftune.console import listening, say, warn
from preftune.data.files import write_json
from preftune.errors import PreftuneError, explaining_storage
from preftune.labels.callables import callable_digest
from preftune.labels.desk import Task
from preftune.labels.scorers import Scorer
from preftune.labels.store import IMPORTED, PEOPLE, Selection
from preftune.lm.contest import Contest
from preftune.lm.framing import Framer
from preftune.lm.sampling import Sampler
from preftune.report.summary import describe_eval
from preftune.report.verdict import verdict
from preftune.results import Sources, Step
from preftune.reward.classifier import load_scorer
from preftune.reward.lessons import informative
from preftune.run.needs import Stage, Upstream
from preftune.run.opening import Run
from preftune.run.paths import FUNCTION_KEYS
from preftune.run.plan import Plan
from preftune.run.rounds import withdrawals
from preftune.run.state import Record, RewardRecord, SplitDigests
from preftune.run.status import ANSWERS, outdated, pending, phase_of, questions_ready, require_prompts
from preftune.runner.foresight import check_ahead
from preftune.runner.keeping import add_evaluation
from preftune.runner.models import reference, tuned, untuned
from preftune.runner.people import People
from preftune.runner.tuning import set_aside_unfinished, take_up_version, tune_round
from preftune.runner.warming import renew_warm_start
from preftune.stages.evaluate import evaluate
from preftune.stages.label import label
from preftune.stages.prompts import split_prompts
from preftune.stages.reward import Job, fit_reward
from preftune.stages.sample import Asker, sample

STEP_SECONDS = 1  # between two writes of a stage's progress


class Runner:
    """Call its steps inside `working`. Each does nothing if its result is up to date."""

    def __init__(self, run: Run, port: int | None = None) -> None:
        self.run, self.port = run, port

    @cached_property
    def people(self) -> People:
        return People(self.run, self.port)

    @cached_property
    def judge(self) -> Scorer | None:
        """None for people."""
        config = self.run.config
        if config.labeler.kind == "human":
            return None
        return load_scorer(
            config.labeler, placement(config).device, self.run.functions.get(config.labeler.function)
        )

    @contextmanager
    def working(self) -> Iterator[None]:
        run = self.run
        with explaining_storage(run.folder), run.locked(), run.hasher.holding_still():
            run.reload()
            try:
                yield
            finally:
                self._note_callables()
            run.settle_phase()

    def prompts(self) -> None:
        run, plan = self.run, Plan(self.run)
        if outdated(plan, "prompts"):
            with self._stage("prompts"):
                require_prompts(plan)
                set_aside_unfinished(run)
                inputs, record = plan.inputs("prompts"), plan.records.prompts
                earlier = run.prompts if record and not run.damaged(record.files) else None
                imported, asked = plan.imported_prompts, run.store.asked_prompts()
                split = split_prompts(run.config, inputs[Upstream.HELD_OUT_COUNT], imported, asked, earlier)
                with run.scratch() as out:
                    write_json(out / "prompts.json", split.model_dump())
                    record = Record(inputs=inputs, files=run.hasher.tree(out), result=SplitDigests.of(split))
                    self._commit(plan, prompts=record)

    def prepare(self) -> dict[Stage, str]:
        """The quick steps that decide what else is due. Returns that, with the reasons."""
        self.prompts()
        with self._stage("prompts"):
            set_aside_unfinished(self.run)
            take_up_version(self.run)
        return pending(Plan(self.run))

    def check_ahead(self, due: dict[Stage, str]) -> None:
        with self._stage(next(iter(due))):
            _ = self.judge or self.people
            check_ahead(self.run, due)

    def warm_start(self) -> None:
        plan = Plan(self.run)
        is_groundless = plan.records.warm_start and plan.config.warm_start.epochs and not plan.is_warmed
        if is_groundless or outdated(plan, "warm_start"):
            with self._stage("warm_start"):
                renew_warm_start(self.run, plan)

    def sample(self) -> None:
        plan = Plan(self.run)
        if questions_ready(plan) < (wanted := plan.pause or plan.own_labels_due):
            with self._stage("sample"):
                sample(self.asker(plan), partial(questions_ready, plan), wanted)

    def label(self) -> None:
        """People's questions are sampled while they answer, and the warm start learns on the way."""
        run, plan = self.run, Plan(self.run)
        if plan.by_people:
            with self.people:
                while self.people.are_needed(plan := Plan(run)):
                    with self._stage("label"):
                        self.ask_people(plan)
                    self.warm_start()
        elif plan.missing_labels() and self.judge:
            with self._stage("label"):
                self.sample()
                task = Task(plan.origin, plan.pool, plan.own_labels_due)
                label(run.config, self.judge, run.store, task, plan.own_label_count())

    def ask_people(self, plan: Plan) -> None:
        """Until the plan's answers are in, or its pause. It needs no `working`."""
        asker = cache(partial(self.asker, plan))
        self.people.collect(plan.labeling, lambda count: asker().ask(count), plan.pause)

    def reward(self) -> None:
        """Uses the picks that are in, so it can run while people are still labeling."""
        run, plan = self.run, Plan(self.run)
        if not run.config.reward.is_learned or not outdated(plan, "reward"):
            return
        if not plan.picks and plan.own_rejections:
            raise PreftuneError('every answer was "all bad": raise labels.total, and write some replies')
        if not plan.picks:
            raise PreftuneError(f"there are no labels yet: run `preftune label {run.folder}`")
        run.brake.check()
        with self._stage("reward"), run.scratch() as out:
            config, split, inputs = run.config, run.prompts, plan.inputs("reward")
            framed = Framer(config, split)
            job = Job(
                config,
                untuned(run),
                reference(run),
                split.train,
                informative(framed.picks(plan.imported, plan.own_picks)),
                framed(plan.imported_rejections, plan.own_rejections),
                framed.examples(plan.examples),
            )
            result = fit_reward(job, _sources(plan), out / "reward", run.folder / "reward", run.brake.check)
            record = RewardRecord(inputs=inputs, files=run.hasher.tree(out), result=result, basis=plan.basis)
            self._commit(plan, reward=record)

    def ppo(self) -> None:
        """The next round. With `labels.rounds = 1`, that is all of it."""
        run, plan = self.run, Plan(self.run)
        if not (this := plan.next_round):
            return
        if run.config.reward.is_learned:
            again = f"run `preftune reward {run.folder}`"
            # Picks that came in since do not spoil a reward model. Any other change does.
            reasons, record = outdated(plan, "reward", ignoring=ANSWERS), plan.records.reward
            if record and not reasons:
                reasons = withdrawals(record.basis.keys, plan.basis.keys.split())
            if reasons:
                raise PreftuneError(f"there is no reward model for these settings ({reasons[0]}): {again}")
            if outdated(plan, "reward"):
                warn(f"the picks have changed. To use them, {again}")
        run.brake.check()
        with self._stage("ppo"):
            self._commit(plan)
            tune_round(run, plan, this, self.judge)

    def eval(self) -> None:
        run, plan = self.run, Plan(self.run)
        if not (done := plan.progress):
            raise PreftuneError(
                f"there is no tuned model for these settings: run `preftune ppo {run.folder}`"
            )
        if not outdated(plan, "eval"):
            return
        with self._stage("eval"):
            config, split, before = run.config, run.prompts, untuned(run)
            prompts = split.held_out[: config.eval.prompts]
            say(f"Evaluating on {len(prompts)} held-out prompts")
            sides = (Sampler.serving(config, model) for model in (tuned(run), before))
            contest = Contest(config, prompts, *sides)
            start = reference(run)
            is_unchanged = not done.result.episodes and start == before  # the guard undid it all
            if plan.by_people and not is_unchanged:
                self.collect_comparisons(contest, plan.comparing)
                plan = Plan(run)
            anchor = contest.theirs if start == before else Sampler.load(config, start)
            result = evaluate(contest, split, anchor, [] if is_unchanged else self.judge or plan.comparisons)
            add_evaluation(run, plan, result)
        (say if result.win_rate_ci[0] > 0.5 else warn)(describe_eval(result))
        say(verdict(config, split.chat, done.course.reward, done.result, result).next_step)

    def collect_comparisons(self, contest: Contest, task: Task) -> None:
        if self.run.store.count_answers(task.counted) < task.total:
            with self.people:
                self.people.collect(task, partial(contest.ask, self.run.store, task.origin))

    @contextmanager
    def _stage(self, stage: Stage) -> Iterator[None]:
        run, phase, written = self.run, phase_of(Plan(self.run), stage), 0.0

        def note(step: Step) -> None:
            nonlocal written
            if time.monotonic() - written > STEP_SECONDS:
                run.store_phase(phase.but(step=step))
                written = time.monotonic()

        run.store_phase(phase)
        try:
            with explaining_storage(run.folder), listening(note):
                yield
        except Exception as error:
            run.store_failure(error)
            raise

    def _commit(self, plan: Plan, **records: object) -> None:
        self.run.commit(self.run.state.with_records(**records).but(seen=plan.seen))

    def asker(self, plan: Plan) -> Asker:
        run, latest = self.run, tuned(self.run) if plan.progress else None
        first = plan.progress.course.basis.own if plan.progress else 0
        first = run.store.position_after(PEOPLE) if plan.by_people else first
        return Asker(run.config, run.prompts, run.store, plan.origin, reference(run), latest, first)

    def _note_callables(self) -> None:
        run, settings = self.run, self.run.saved.settings
        used = {key: settings[key] for key in FUNCTION_KEYS if settings[key] in run.functions}
        if left := {key: (name, callable_digest(run.functions[name])) for key, name in used.items()}:
            with run.scratch():
                run.commit(run.state.but(left=left))


def _sources(plan: Plan) -> Sources:
    return Sources(
        imported=plan.store.sources(Selection(IMPORTED)),
        own=len(plan.own_picks),
        people=len(plan.store.sources(plan.labeling.counted)) if plan.by_people else 0,
        model=None if plan.by_people else plan.config.labeler.public_name,
        written=sum(pick.written for pick in plan.picks),
        all_bad=len(plan.imported_rejections + plan.own_rejections),
        examples=len(plan.examples),
    )
