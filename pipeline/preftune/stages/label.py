"""Label: a person, a classifier or a function picks the best candidate of each question."""

from collections.abc import Callable

from preftune.console import progress, say
from preftune.digest import derive_seed
from preftune.labels.desk import Task
from preftune.labels.scorers import pick_best, score_groups
from preftune.labels.store import PEOPLE
from preftune.run.folder import Run
from preftune.run.plan import Plan
from preftune.runner import models
from preftune.runner.people import People
from preftune.stages.sample import Asker, sample

CHUNK = 64


def label(run: Run, people: People | None = None) -> None:
    """Returns when the next round's picks are in. `people` is an app to use instead of opening one."""
    plan = Plan(run)
    if not plan.by_people:
        _label_by_model(run)
    elif plan.own_label_count() < plan.own_labels_due():
        with people or People(run) as people:
            people.collect(*_people_task(run))


def serve(run: Run, port: int | None = None) -> None:
    """Keep the app open for people until Ctrl-C. Other stages can run meanwhile."""
    People(run, port).serve_until_interrupted(lambda: _people_task(run))


def _people_task(run: Run) -> tuple[Task, Callable[[int], None]]:
    asker = Asker(run)
    return Task(asker.origin, PEOPLE, Plan(run).own_labels_due()), asker.ask


def _label_by_model(run: Run) -> None:
    plan, settings = Plan(run), run.config.labeler
    with run.locked():
        sample(run)
        done, total, pool = plan.own_label_count(), plan.own_labels_due(), plan.pool()
        waiting = list(run.store.unanswered(plan.origin(), pool).items())[: max(0, total - done)]
        if not waiting:
            return
        scorer, name = models.model_labeler(run), getattr(settings, settings.kind)
        with progress("Labeling", total, done) as show:
            for start in range(0, len(waiting), CHUNK):
                ids, questions = zip(*waiting[start : start + CHUNK], strict=True)
                scores = score_groups(
                    scorer, [q.prompt for q in questions], [q.candidates for q in questions]
                )
                best = [
                    pick_best(row, derive_seed(run.config.seed, "tie", question.position))
                    for row, question in zip(scores, questions, strict=True)
                ]
                run.store.add_model_picks(pool, name, settings.kind, dict(zip(ids, best, strict=True)))
                show(done + start + len(ids))
        say(f"Model-labelled: {plan.own_label_count()} picks by {name}")
