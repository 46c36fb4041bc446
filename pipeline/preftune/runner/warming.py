"""Keeps the warm start in step with the replies that it is to imitate."""

from preftune.lm.framing import Framer
from preftune.run.needs import Upstream
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.run.state import WarmRecord
from preftune.run.teaching import name_of
from preftune.runner.tuning import set_aside_unfinished
from preftune.stages.warm_start import warm_start


def renew_warm_start(run: Run, plan: Plan) -> None:
    """From all the replies that are in. If every one has been withdrawn, the run has none again."""
    set_aside_unfinished(run)
    teaching, config, split, record = plan.teaching, run.config, run.prompts, None
    with run.scratch() as out:
        if plan.is_warmed:
            taught = Framer(config, split).examples(teaching.imported, teaching.own)
            result = warm_start(config, split, taught, out / "warm")
            record = WarmRecord(
                inputs=plan.inputs("warm_start") | {Upstream.TAUGHT: name_of(teaching.keys)},
                files=run.hasher.tree(out),
                result=result,
                taught=" ".join(teaching.keys),
                milestone=teaching.milestone,
            )
        run.commit(run.state.with_records(warm_start=record).but(seen=plan.seen))
