"""Label: a classifier or a function picks the best candidate of each question. People do it in the app."""

from itertools import batched

from preftune.config import Config
from preftune.console import progress, say
from preftune.digest import derive_seed
from preftune.labels.desk import Task
from preftune.labels.scorers import Scorer, pick_best, score_groups
from preftune.labels.store import Store

CHUNK = 64  # picks between two writes


def label(config: Config, judge: Scorer, store: Store, task: Task, done: int) -> None:
    """`done` of the task's picks are already in."""
    labeler, waiting = config.labeler, list(store.unanswered(task.origin, task.pool).items())
    with progress("Labeling", task.total, done) as show:
        for chunk in batched(waiting[: task.total - done], CHUNK):
            ids, questions = zip(*chunk, strict=True)
            scores = score_groups(judge, [q.prompt for q in questions], [q.candidates for q in questions])
            best = [
                pick_best(row, derive_seed(config.seed, "tie", question.position))
                for row, question in zip(scores, questions, strict=True)
            ]
            store.add_model_picks(task.pool, labeler.name, labeler.kind, dict(zip(ids, best, strict=True)))
            show(done := done + len(ids))
    say(f"Model-labelled: {done} picks by {labeler.name}")
