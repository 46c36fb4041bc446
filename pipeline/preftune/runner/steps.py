"""The runner: it sees whether a stage is due, hands it its inputs, and stores its result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from preftune.compute.device import placement
from preftune.console import say, warn
from preftune.data.files import write_json
from preftune.errors import PreftuneError, explaining_storage, first_line
from preftune.labels.callables import callable_digest
from preftune.labels.desk import Task
from preftune.labels.scorers import Scorer
from preftune.labels.store import IMPORTED, Selection
from preftune.report.summary import describe_eval
from preftune.results import Phase, Sources
from preftune.reward.classifier import load_scorer
from preftune.run.needs import Stage, Upstream
from preftune.run.opening import Run
from preftune.run.paths import FUNCTION_KEYS
from preftune.run.plan import Plan, withdrawals
from preftune.run.state import Record, RewardRecord, SplitDigests
from preftune.run.status import PHASES, outdated, pending, questions_ready, require_prompts
from preftune.runner import models
from preftune.runner.foresight import check_ahead
from preftune.runner.keeping import add_evaluation
from preftune.runner.people import People
from preftune.runner.tuning import set_aside_unfinished, take_up_version, tune_round
from preftune.stages.evaluate import Contest
from preftune.stages.label import label
from preftune.stages.prompts import split_prompts
from preftune.stages.reward import fit_reward, training_picks
from preftune.stages.sample import Asker, sample
from preftune.stages.warm_start import warm_start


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
                imported, asked = [pick.prompt for pick in plan.imported], run.store.asked_prompts()
                split = split_prompts(run.config, inputs[Upstream.HELD_OUT_COUNT], imported, asked, earlier)
                with run.scratch() as out:
                    write_json(out / "prompts.json", split.model_dump())
                    record = Record(inputs=inputs, files=run.hasher.tree(out), result=SplitDigests.of(split))
                    self._commit(plan, prompts=record)

    def prepare(self) -> dict[Stage, str]:
        """The quick steps that decide what else is due. Returns that, with the reasons."""
        self.prompts()
        with self._stage("ppo"):
            set_aside_unfinished(self.run)
            take_up_version(self.run)
        return pending(Plan(self.run))

    def check_ahead(self, due: dict[Stage, str]) -> None:
        with self._stage(next(iter(due))):
            _ = self.judge or self.people
            check_ahead(self.run, due)

    def warm_start(self) -> None:
        run, plan = self.run, Plan(self.run)
        if outdated(plan, "warm_start"):
            with self._stage("warm_start"), run.scratch() as out:
                result = warm_start(run.config, run.prompts, out / "warm")
                record = Record(inputs=plan.inputs("warm_start"), files=run.hasher.tree(out), result=result)
                self._commit(plan, warm_start=record)

    def sample(self) -> None:
        plan = Plan(self.run)
        if questions_ready(plan) < plan.own_labels_due:
            with self._stage("sample"):
                sample(self._asker(plan), partial(questions_ready, plan), plan.own_labels_due)

    def label(self) -> None:
        """People's questions are sampled while they answer."""
        run, plan = self.run, Plan(self.run)
        if (done := plan.own_label_count()) < plan.own_labels_due:
            with self._stage("label"):
                if self.judge:
                    self.sample()
                    task = Task(plan.origin, plan.pool, plan.own_labels_due)
                    label(run.config, self.judge, run.store, task, done)
                else:
                    with self.people:
                        self.people.collect(*self.people_task(plan))

    def people_task(self, plan: Plan) -> tuple[Task, Callable[[int], None]]:
        return plan.labeling, self._asker(plan).ask

    def reward(self) -> None:
        """Uses the picks that are in, so it can run while people are still labeling."""
        run, plan = self.run, Plan(self.run)
        if not run.config.reward.is_learned or not outdated(plan, "reward"):
            return
        if not plan.picks:
            raise PreftuneError(f"there are no labels yet: run `preftune label {run.folder}`")
        run.store.require_not_halted()
        with self._stage("reward"), run.scratch() as out:
            config, split, inputs = models.untuned(run), run.prompts, plan.inputs("reward")
            picks = training_picks(config, split, plan.imported, plan.own_picks)
            result = fit_reward(
                config, split, picks, _sources(plan), out / "reward", run.store.require_not_halted
            )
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
            reasons, record = outdated(plan, "reward", ignoring=Upstream.PICKS), plan.records.reward
            if reasons := reasons or (withdrawals(record.basis, plan.basis.keys.split()) if record else []):
                raise PreftuneError(f"there is no reward model for these settings ({reasons[0]}): {again}")
            if outdated(plan, "reward"):
                warn(f"the picks have changed. To use them, {again}")
        run.store.require_not_halted()
        with self._stage("ppo"):
            self._commit(plan)
            tune_round(run, plan, this, self.judge)

    def eval(self) -> None:
        run, plan = self.run, Plan(self.run)
        if not plan.progress:
            raise PreftuneError(
                f"there is no tuned model for these settings: run `preftune ppo {run.folder}`"
            )
        if not outdated(plan, "eval"):
            return
        with self._stage("eval"):
            contest = Contest(models.untuned(run), run.prompts, models.policy_folder(run))
            if plan.by_people and len(plan.comparisons) < plan.comparing.total:
                with self.people:
                    self.people.collect(
                        plan.comparing, partial(contest.ask, run.store, plan.comparing.origin)
                    )
                plan = Plan(run)
            add_evaluation(run, plan, result := contest.evaluate(self.judge or plan.comparisons))
        (say if result.win_rate_ci[0] > 0.5 else warn)(describe_eval(result))

    @contextmanager
    def _stage(self, stage: Stage) -> Iterator[None]:
        run = self.run
        run.store_phase(Phase(name=PHASES[stage]))
        try:
            with explaining_storage(run.folder):
                yield
        except Exception as error:
            with suppress(OSError, PreftuneError):  # the disk may be what failed
                if not run.store.halt_reason():
                    run.store_phase(Phase(name="failed", reason=first_line(error)))
            raise

    def _commit(self, plan: Plan, **records: object) -> None:
        self.run.commit(self.run.state.with_records(**records).but(seen=plan.seen))

    def _asker(self, plan: Plan) -> Asker:
        run, tuned = self.run, models.policy_folder(self.run) if plan.progress else None
        first = plan.progress.course.basis.own if plan.progress else 0
        return Asker(models.untuned(run), run.prompts, run.store, plan.origin, tuned, first)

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
    )
