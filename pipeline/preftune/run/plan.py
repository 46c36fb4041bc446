"""A run as it stands at one moment: each stage's inputs, the picks in use, and how far tuning has come."""

from collections.abc import Container
from functools import cached_property
from itertools import chain

from preftune.config import flatten
from preftune.digest import digest
from preftune.labels.desk import Task
from preftune.labels.records import Answer
from preftune.labels.store import IMPORTED, PEOPLE, Example, Pick, Rejection, Selection
from preftune.report.summary import describe_change
from preftune.run.folder import CHECKPOINT, RunFolder
from preftune.run.identity import CONTENT_KEYS
from preftune.run.needs import LABELER_KEYS, NEEDS, Stage, Upstream, idle_keys
from preftune.run.recipes import DEFAULTS
from preftune.run.rounds import Round, schedule, withdrawals
from preftune.run.state import Basis, Checkpoint, Course, Inputs, State, TuningRecord
from preftune.run.teaching import Teaching, milestones, name_of, to_imitate

OUTDATED_BEFORE = "it was out of date before the upgrade"


class Plan:
    """Make a new one after each change to the run."""

    def __init__(self, run: RunFolder, state: State | None = None) -> None:
        self.run, self.config, self.store, self.state = run, run.config, run.store, state or run.state
        self.records, self.settings = self.state.records, flatten(run.config.model_dump())
        self.by_people, self.idle = run.config.labeler.kind == "human", idle_keys(run.config)

    # Inputs

    def inputs(self, stage: Stage) -> Inputs:
        settings, results = NEEDS[stage]
        return self._values(settings) | {str(result): self._upstream(result) for result in results}

    def name(self, stage: Stage) -> str:
        """Empty values are left out, so that a key added in a later release renames nothing."""
        return digest({key: value for key, value in self.inputs(stage).items() if value})

    def changes(self, stage: Stage, before: Inputs, ignoring: Container[str] = ()) -> list[str]:
        if not before:
            return [OUTDATED_BEFORE]
        return [
            f"{key} changed" if key in CONTENT_KEYS or key not in DEFAULTS else describe_change(key, old, new)
            for key, new in self.inputs(stage).items()
            if key not in ignoring and (old := before.get(key, DEFAULTS.get(key))) != new
        ]

    @cached_property
    def seen(self) -> dict[str, tuple[str, str]]:
        """Files that have gone count as unchanged, so that a run can move to another machine."""
        seen = {}
        for key in set(CONTENT_KEYS) - self.idle:
            value, last = self.settings[key], self.state.seen.get(key)
            now = self.run.hasher.setting(key, value)
            seen[key] = last if now is None and last and last[0] == value else (value, now or value)
        return seen

    def _values(self, keys: tuple[str, ...]) -> Inputs:
        return {
            k: self.seen[k][1] if k in self.seen else self.settings[k] for k in keys if k not in self.idle
        }

    def _upstream(self, result: Upstream) -> object:
        config, split = self.config, self.records.prompts and self.records.prompts.result
        match result:
            case Upstream.IMPORTED_PROMPTS:
                return None if config.prompts.source else digest(sorted(set(self.imported_prompts)))
            case Upstream.HELD_OUT_COUNT:
                return max(config.eval.prompts, split.wanted if split else 0)
            case Upstream.TRAINING_PROMPTS:
                return split and split.train
            case Upstream.VALIDATION_PROMPTS:
                return split and split.validation
            case Upstream.HELD_OUT_PROMPTS:
                return split and split.held_out
            case Upstream.REFERENCES:
                return split and split.references
            case Upstream.TAUGHT:
                record, now = self.records.warm_start, self.teaching
                return name_of(record.taught.split() if record and now.is_met_by(record) else now.keys)
            case Upstream.UNTUNED:
                return self.name("warm_start") if self.is_warmed else self.seen["model"][1]
            case Upstream.SAMPLED:
                return self.progress and digest(self.progress.weights, self.progress.course.end)
            case Upstream.QUESTIONS:
                return self.origin
            case Upstream.LABELER:
                return digest(self._values(LABELER_KEYS))
            case Upstream.PICKS:
                return digest(self.basis.keys)
            case Upstream.OTHER_ANSWERS:
                others: list[Answer] = [*self.examples, *self.imported_rejections, *self.own_rejections]
                return name_of([answer.key for answer in others])
            case Upstream.TUNED:
                return self.records.ppo and self.records.ppo.weights
            case Upstream.COMPARISONS:
                return digest([answer.key for answer in self.comparisons]) if self.by_people else None

    # Picks

    @cached_property
    def origin(self) -> str:
        """Names the questions of the coming round."""
        return self.name("sample")

    @cached_property
    def pool(self) -> str:
        """People's picks stay in use whatever the models and prompts. A model's are made again."""
        return PEOPLE if self.by_people else self.name("label")

    @cached_property
    def labels_wanted(self) -> int:
        """In all, before the coming round."""
        if self.is_closed or not self.config.reward.is_learned:
            return 0
        return self.scheduled_round.labels if self.scheduled_round else self.config.labels.total

    @cached_property
    def own_labels_due(self) -> int:
        return max(0, self.labels_wanted - self.store.count_answers(IMPORTED))

    @cached_property
    def earlier_batches(self) -> list[Selection]:
        """A model labeler's picks of the rounds that are done."""
        batches = self.progress.course.basis.batches if self.progress and not self.by_people else []
        return [Selection(pool, count) for pool, count in batches]

    @cached_property
    def earlier_count(self) -> int:
        return sum(map(self.store.count_picks, self.earlier_batches))

    @cached_property
    def own_selections(self) -> list[Selection]:
        """Importing more takes none of a model's picks out of use."""
        if self.by_people:
            return [self.labeling.counted]
        return [*self.earlier_batches, Selection(self.pool, max(0, self.labels_wanted - self.earlier_count))]

    def own_label_count(self) -> int:
        """As the store is now."""
        return sum(map(self.store.count_answers, self.own_selections))

    def missing_labels(self) -> int:
        """Of those that are due, as the store is now."""
        return max(0, self.own_labels_due - self.own_label_count())

    @cached_property
    def imported(self) -> list[Pick]:
        return self.store.picks(IMPORTED)

    @cached_property
    def examples(self) -> list[Example]:
        return self.store.examples()

    @cached_property
    def imported_rejections(self) -> list[Rejection]:
        return self.store.rejections(IMPORTED)

    @cached_property
    def own_rejections(self) -> list[Rejection]:
        return self.store.rejections(self.labeling.counted) if self.by_people else []

    @property
    def imported_prompts(self) -> list[str]:
        answers: list[Answer] = [*self.imported, *self.examples, *self.imported_rejections]
        return [answer.prompt for answer in answers]

    @cached_property
    def _own_batches(self) -> list[list[Pick]]:
        return list(map(self.store.picks, self.own_selections))

    @property
    def own_picks(self) -> list[Pick]:
        return [pick for batch in self._own_batches for pick in batch]

    @property
    def picks(self) -> list[Pick]:
        return self.imported + self.own_picks

    @cached_property
    def basis(self) -> Basis:
        batches = zip(self.own_selections, self._own_batches, strict=True)
        return Basis(
            keys=" ".join(sorted(pick.key for pick in self.picks)),
            batches=[(chosen.pool, len(picks)) for chosen, picks in batches if picks and not self.by_people],
            own=len(self.own_picks),
        )

    @cached_property
    def labeling(self) -> Task:
        return self._task(self.origin, PEOPLE, self.own_labels_due)

    @cached_property
    def comparing(self) -> Task:
        temperature = [self.config.eval.temperature] if self.config.eval.temperature else []
        return self.comparison(self._upstream(Upstream.TUNED), *temperature)

    def comparison(self, *models: object) -> Task:
        """Blind, on the held-out prompts, of the models that these values identify."""
        name = digest(*models, self._upstream(Upstream.HELD_OUT_PROMPTS))
        return self._task(name, name, self.config.eval.comparisons)

    @cached_property
    def comparisons(self) -> list[Pick | Rejection]:
        return self.store.answers(self.comparing.counted)

    def _task(self, origin: str, pool: str, total: int) -> Task:
        return Task(origin, pool, total, self.config.labeler.wording, self.config.labels.mix_instructions)

    @property
    def _people(self) -> Selection:
        return self._task("", PEOPLE, 0).counted

    @cached_property
    def _peoples_picks(self) -> list[Pick]:
        return self.store.picks(self._people) if self.by_people else []

    @cached_property
    def _lasting_keys(self) -> list[str]:
        """Of the picks that do not depend on how far tuning has come."""
        return [pick.key for pick in self.imported + self._peoples_picks]

    # The warm start

    @cached_property
    def teaching(self) -> Teaching:
        """A model labeler's picks are not among it: they follow from ρ, so ρ cannot follow from them."""
        config, count = self.config, self.store.count_answers(IMPORTED)
        count += self.store.count_answers(self._people) if self.by_people else 0
        milestone = max((each for each in milestones(config) if each <= count), default=0)
        own = to_imitate(self._peoples_picks, config) if milestone or self.records.warm_start else []
        return Teaching(self.examples + to_imitate(self.imported, config), own, milestone)

    @cached_property
    def is_warmed(self) -> bool:
        """While people have yet to give it any reply, a warm start waits."""
        has_replies = self.config.prompts.reference or not self.by_people
        return bool(self.config.warm_start.epochs and (has_replies or self._upstream(Upstream.TAUGHT)))

    @cached_property
    def pause(self) -> int | None:
        """The count of the run's own answers at which the warm start is due, if that is before the last."""
        imported, settings = self.store.count_answers(IMPORTED), self.config.warm_start
        is_ahead = self.own_label_count() < settings.after - imported < self.own_labels_due
        return settings.after - imported if settings.epochs and self.by_people and is_ahead else None

    # Tuning

    def obstacles(self, course: Course, any_length: bool = False) -> list[str]:
        """Why tuning cannot go on from this course. Empty if it can."""
        basis, config = course.basis, self.config
        reasons = self.changes("ppo", course.inputs, () if basis.own else [Upstream.LABELER])
        if (reached := course.end - course.extra) > config.ppo.iterations and not any_length:
            reasons.append(f"ppo.episodes is below the {reached * config.ppo.batch} that were tuned")
        if basis.batches and basis.own > config.labels.total:
            reasons.append(f"labels.total is below the {basis.own} picks that it learned from")
        made = (pick.key for batch in basis.batches for pick in self.store.picks(Selection(*batch)))
        return reasons or withdrawals(basis.keys, chain(self._lasting_keys, made))

    @cached_property
    def closing(self) -> str:
        return digest(self.config.ppo.episodes, self.config.labels.total, sorted(self._lasting_keys))

    @cached_property
    def is_closed(self) -> bool:
        return bool(self.progress and self.progress.closed and self.progress.closed == self.closing)

    @cached_property
    def progress(self) -> TuningRecord | None:
        """The current version, if tuning can go on from it."""
        if not (record := self.records.ppo):
            return None
        is_closed = bool(record.closed) and record.closed == self.closing
        return None if self.obstacles(record.course, any_length=is_closed) else record

    @cached_property
    def unfinished(self) -> Checkpoint | None:
        """A checkpoint whose weights no version has, whether or not tuning can go on from it."""
        checkpoint = self.state.checkpoint
        return (
            checkpoint
            if checkpoint and not checkpoint.is_kept and (self.run.folder / CHECKPOINT).exists()
            else None
        )

    @cached_property
    def resumable(self) -> Checkpoint | None:
        """The checkpoint, if it is from the middle of the coming round or the end of the one before."""
        checkpoint, done = self.state.checkpoint, self.progress
        if self.unfinished:
            course = self.unfinished.course
            return None if course.follows != (done and done.version) or self.obstacles(course) else checkpoint
        return checkpoint if checkpoint and done and checkpoint.course == done.course else None

    @cached_property
    def rounds(self) -> list[Round]:
        return schedule(self.config, self.progress.course.extra if self.progress else 0)

    @cached_property
    def rounds_done(self) -> int:
        return sum(each.end <= self.progress.course.end for each in self.rounds) if self.progress else 0

    @cached_property
    def scheduled_round(self) -> Round | None:
        return None if self.is_closed else next(iter(self.rounds[self.rounds_done :]), None)

    @cached_property
    def next_round(self) -> Round | None:
        """A reward model with other picks than the last scheduled round's gets one more."""
        reward = self.records.reward if self.config.reward.is_learned else None
        if self.scheduled_round or not self.progress or not reward or self.is_closed:
            return self.scheduled_round
        course, length = self.progress.course, schedule(self.config)[0].end
        if reward.basis.keys == course.basis.keys:
            return None
        return Round(course.end + length, course.extra + length, self.config.labels.total)
