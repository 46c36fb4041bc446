"""Warm start: learn to imitate the training prompts' references. The result is ρ from then on."""

from preftune.compute.ranks import Shared
from preftune.console import progress, say
from preftune.errors import PreftuneError
from preftune.run.folder import PromptSplit, Run
from preftune.run.plan import Plan
from preftune.stages.prompts import prepare_prompts


def warm_start(run: Run) -> PromptSplit:
    """Every later stage calls this first. It does no more than read the prompts unless it is switched on."""
    plan, config, prompts = Plan(run), run.config, prepare_prompts(run)
    if not config.warm_start.epochs or plan.is_current("warm_start"):
        return prompts
    examples = [(p, prompts.references[p][0]) for p in prompts.train if p in prompts.references]
    if not (examples := examples[: config.warm_start.examples]):
        raise PreftuneError("a warm start needs replies to imitate: name their column in prompts.reference")
    from preftune.tuning.warm_start import fine_tune  # TRL is slow to import

    with (
        run.locked(),
        run.producing("warm_start", plan.warm_start_inputs()) as (out, record),
        progress("Warm start, %", 100) as show,
    ):
        trained = Shared(fine_tune, config, examples, folder=out / "warm", show=lambda s: show(int(100 * s)))
        record["result"] = {"examples": len(examples), "loss": trained.local}
    say(f"Warm start: mean loss {trained.local:.2f} on {len(examples)} examples")
    return prompts
