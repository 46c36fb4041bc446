"""Which stages are out of date and why, and the phase that the run is in."""

import shlex
from collections.abc import Container
from typing import Literal

from preftune.data.prompt_sources import require_source
from preftune.labels.store import IMPORTED, PEOPLE, Selection
from preftune.results import Phase, PhaseName, Status
from preftune.run.needs import Stage, Upstream
from preftune.run.plan import Plan

COMMANDS: tuple[Stage, ...] = ("sample", "label", "reward", "ppo", "eval")  # each brings what it needs
PHASES: dict[Stage, PhaseName] = {
    "prompts": "collecting",
    "warm_start": "training",
    "sample": "collecting",
    "label": "collecting",
    "reward": "training",
    "ppo": "training",
    "eval": "comparing",
}
ANSWERS = (Upstream.PICKS, Upstream.OTHER_ANSWERS)
NOT_RUN = "it has not run yet"


def outdated(
    plan: Plan, stage: Literal["prompts", "warm_start", "reward", "eval"], ignoring: Container[str] = ()
) -> list[str]:
    """Why a stage's own record no longer stands. Empty if it does."""
    if stage == "warm_start" and not plan.is_warmed:
        return []
    if not (record := getattr(plan.records, stage)):
        return [NOT_RUN]
    ignoring = ANSWERS if plan.is_closed else ignoring
    return plan.changes(stage, record.inputs, ignoring) or _damage(plan, record.files)


def pending(plan: Plan) -> dict[Stage, str]:
    """The stages that will run, in order, each with its reasons."""
    found: dict[Stage, str] = {}

    def note(stage: Stage, reasons: list[str], *after: Stage) -> None:
        if reasons := reasons or [f"if {name} gives another result" for name in after if name in found][:1]:
            found[stage] = "; ".join(reasons)

    note("prompts", outdated(plan, "prompts"))
    if plan.is_warmed:
        note("warm_start", outdated(plan, "warm_start"), "prompts")
    if plan.config.reward.is_learned:
        if missing := plan.missing_labels():
            note("sample", [] if _has_questions(plan) else ["it has too few questions"], "prompts")
            note("label", [f"{missing} of {plan.labels_wanted} picks are still to make"])
        elif plan.own_labels_due and not plan.by_people:  # people's picks outlive their prompts
            note("sample", [], "prompts")
            note("label", [], "prompts")
        note("reward", outdated(plan, "reward"), "label", "warm_start", "prompts")
    note("ppo", _tuning_reasons(plan), "reward", "warm_start", "prompts")
    note("eval", outdated(plan, "eval"), "ppo")
    return found


def require_prompts(plan: Plan) -> None:
    source = plan.config.prompts.source
    if outdated(plan, "prompts") and (source or not plan.imported_prompts):
        require_source(source)


def questions_ready(plan: Plan) -> int:
    """The run's own picks and the questions that could give more, as the store is now."""
    if plan.by_people:
        return plan.own_label_count() + plan.store.count_unseen(plan.origin)
    return plan.own_label_count() + len(plan.store.unanswered(plan.origin, plan.pool))


def phase_of(plan: Plan, stage: Stage | None) -> Phase:
    name, rounds = PHASES[stage] if stage else "finished", len(plan.rounds)
    return Phase(name=name, stage=stage, round=min(plan.rounds_done + 1, rounds), rounds=rounds)


def due_phase(plan: Plan, stages: dict[Stage, str]) -> Phase:
    """Of a run that nothing is working on, given its `pending` stages."""
    return phase_of(plan, next((stage for stage in COMMANDS if stage in stages), None))


def status(plan: Plan) -> Status:
    config, store, done, stages = plan.config, plan.store, plan.progress, pending(plan)
    halt, stored, imported = store.halt_reason(), plan.run.stored_phase, store.count_answers(IMPORTED)
    # A stored phase cannot know of a file that was edited since, so only the records can say "finished".
    phase = stored if stored and stages and stored.name != "finished" else due_phase(plan, stages)
    command = "unhalt" if halt else next((stage for stage in COMMANDS if stage in stages), None)
    skipped = () if config.reward.is_learned else COMMANDS[:3]
    reward, evaluation = plan.records.reward, plan.records.eval
    return Status(
        phase=Phase(name="halted", reason=halt) if halt else phase,
        stages={s: "not needed" if s in skipped else "to do" if s in stages else "done" for s in COMMANDS},
        reasons={str(stage): reason for stage, reason in stages.items() if reason != NOT_RUN},
        labels=imported + plan.own_label_count(),
        labels_imported=imported,
        labels_total=config.labels.total,
        labeler=config.labeler.kind,
        other_instructions=other_instructions(plan),
        mixes_instructions=config.labels.mix_instructions,
        rounds_done=plan.rounds_done,
        rounds=len(plan.rounds),
        version=plan.records.ppo.version if plan.records.ppo else None,
        halted=halt,
        problems=done.result.problems if done else [],
        reward=reward.result if reward and not skipped and not outdated(plan, "reward") else None,
        eval=evaluation.result if evaluation and "eval" not in stages else None,
        next=command and f"preftune {command} {shlex.quote(str(plan.run.folder))}",
    )


def other_instructions(plan: Plan) -> int:
    """How many of people's picks were made under another instruction than today's."""
    same = Selection(PEOPLE, instruction=plan.config.labeler.wording)
    return plan.store.count_picks(PEOPLE) - plan.store.count_picks(same) if plan.by_people else 0


def _has_questions(plan: Plan) -> bool:
    """People can start with one, since more are sampled while they answer."""
    if plan.by_people:
        return plan.store.count_unseen(plan.origin, 1) > 0
    return questions_ready(plan) >= plan.own_labels_due


def _tuning_reasons(plan: Plan) -> list[str]:
    record, batch = plan.records.ppo, plan.config.ppo.batch
    if plan.resumable and plan.unfinished and plan.next_round:
        return [f"it goes on from episode {plan.resumable.course.end * batch}"]
    if plan.unfinished and plan.next_round and (reasons := plan.obstacles(plan.unfinished.course)):
        return [*reasons, "the unfinished tuning is kept as a version"]
    if not record:
        return [NOT_RUN]
    if not plan.progress:
        return [*plan.obstacles(record.course), f"it starts again, and version {record.version} is kept"]
    if plan.scheduled_round:
        return [f"it goes on from episode {record.course.end * batch}"]
    return ["new picks get one more round"] if plan.next_round else _damage(plan, record.files)


def _damage(plan: Plan, files: dict[str, str]) -> list[str]:
    return [f"{name} is damaged or gone" for name in plan.run.damaged(files)[:1]]
