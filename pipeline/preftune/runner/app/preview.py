"""A look at a new run before anyone spends time on it: a few samples, and how long it will take."""

from preftune.results import Estimate
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune_ui.project import Preview

QUESTIONS = 4  # they are the first that the person will be asked
ESTIMATE = "estimate"


def keep_estimate(run: Run, estimate: Estimate) -> None:
    run.store.remember(ESTIMATE, estimate.model_dump_json())


def read_preview(run: Run) -> Preview | None:
    questions = list(run.store.open_questions(Plan(run).origin, QUESTIONS).values())
    if not (questions and (kept := run.store.recall(ESTIMATE))):
        return None
    split = run.prompts
    return Preview(
        questions, len(split.train), len(split.held_out), Estimate.model_validate_json(kept).seconds
    )
