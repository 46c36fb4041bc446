"""`estimate`, and the refusal of a run that cannot fit."""

import shutil

from preftune.compute.memory import capacity
from preftune.errors import PreftuneError
from preftune.lm.base import Source
from preftune.report.summary import describe_bytes
from preftune.results import Cost, Estimate
from preftune.run.needs import Stage
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.run.status import pending
from preftune.runner import models
from preftune.runner.estimate.pace import Pace
from preftune.runner.estimate.space import Space
from preftune.runner.estimate.times import Times, answers_left

STAGES: tuple[Stage, ...] = ("warm_start", "sample", "label", "reward", "ppo", "eval")
WRITTEN_BYTES = 200e6  # a second, with their digests


def estimate_costs(run: Run) -> Estimate:
    """Loads the run's models, and times one small batch through each."""
    stages, space = _remaining(plan := Plan(run)), Space(plan)
    require_fit(plan)
    costs = {}
    if stages:
        is_warm = plan.records.warm_start and "warm_start" not in pending(plan)
        start = models.reference(run) if is_warm else Source(plan.config.model)
        times = Times(plan, Pace(plan.config, start, run.prompts.train))
        for stage in stages:
            seconds = times.of(stage) + (disk := space.disk(stage)) / WRITTEN_BYTES
            costs[str(stage)] = Cost(seconds=seconds, memory=space.memory(stage), disk=disk)
    answers = answers_left(plan) + plan.config.eval.comparisons if plan.by_people and stages else 0
    free = shutil.disk_usage(run.folder).free
    return Estimate(stages=costs, answers=answers, device=space.device.type, memory=_room(space), disk=free)


def require_fit(plan: Plan) -> None:
    config, space = plan.config, Space(plan)
    need, stage = max(((space.memory(stage), stage) for stage in _remaining(plan)), default=(0, "eval"))
    if need > (room := _room(space)):
        remedy = "lower memory.microbatch_tokens" if config.lora.rank else "set lora.rank = 16"
        raise PreftuneError(
            f"{stage} with {config.model} needs about {describe_bytes(need)} of memory, and has "
            f"{describe_bytes(room)}: {remedy} or choose a smaller model. To label here and train on a "
            "larger machine, set memory.gib to that one's"
        )


def _room(space: Space) -> int:
    return int(space.config.memory.gib * 2**30) or capacity(space.device)


def _remaining(plan: Plan) -> list[Stage]:
    """With those that only a later round, or answers that are still to come, will make due."""
    due, config = set(pending(plan)), plan.config
    if answers_left(plan):
        due |= {"sample", "label", "reward"}
        due |= {"warm_start"} if config.warm_start.epochs and plan.by_people and not plan.progress else set()
    return [stage for stage in STAGES if stage in due]
