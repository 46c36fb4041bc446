"""People as the labeler: opens the app, and keeps its queue full until enough answers are in."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from preftune.console import listening, progress, warn
from preftune.labels.desk import Task
from preftune.labels.store import IMPORTED
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.runner.app.address import opened, read_team
from preftune.runner.app.room import Room, make_desk
from preftune_ui.project import Site

QUESTIONS_AHEAD = 64
SPARE_QUESTIONS = 8  # beyond the target, for skips
BATCHES = (4, 16)  # the fewest and most questions sampled at once: an empty queue should not wait long
POLL_SECONDS = 0.2
READING_SECONDS = 20  # at the target, for those who are still reading a question
UNDO_SECONDS = 4  # and for taking back the last answer


class People:
    """A context that may be entered again. A run with no app gets one, from first need to the end."""

    def __init__(self, run: Run, port: int | None = None) -> None:
        self.run, self.port, self.team = run, port, read_team(run.config.app, run.folder)
        self.desk, self._is_open = run.desk or make_desk(run), bool(run.desk)
        self._stack, self._depth = ExitStack(), 0

    def __enter__(self) -> Self:
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._stack.close()
            self._is_open = bool(self.run.desk)

    def open(self) -> None:
        if not self._is_open:
            room, self._is_open = Room(self.run, self.desk), True
            self._stack.enter_context(opened(Site(self.team, lambda name: room), room.config.app, self.port))

    def are_needed(self, plan: Plan) -> bool:
        """Until the desk has closed, an answer can still be undone."""
        return plan.missing_labels() > 0 or self.desk.task is not None

    def collect(self, task: Task, ask: Callable[[int], None], pause: int | None = None) -> None:
        """Returns when the task's answers are in, or `pause` of them. `ask(count)` adds questions.

        After a pause, people go on with the spare questions. A halt holds everything.
        It also returns after an import, which changes how many answers are due.
        """
        self.desk.task, store, was_halted, goal = task, self.run.store, False, pause or task.total
        imported = store.next_position(IMPORTED)
        self.open()
        done = min(task.total, store.count_answers(task.counted))
        # The Label tab counts answers itself, so they are no step of the phase.
        with listening(lambda step: None), progress("Answers", max(1, task.total), done) as show:
            while task.is_comparison or store.next_position(IMPORTED) == imported:
                self.run.brake.check_pause()
                show(min(count := store.count_answers(task.counted), task.total))
                if (halt := store.halt_reason()) and not was_halted:
                    warn(f"halted by {halt}. To go on: preftune unhalt {self.run.folder}")
                was_halted, wanted = bool(halt), min(QUESTIONS_AHEAD, goal - count + SPARE_QUESTIONS)
                is_in = count >= goal and not halt
                if is_in and (pause or self.desk.close_if_complete(READING_SECONDS, UNDO_SECONDS)):
                    return
                ready = store.count_unseen(task.origin, wanted)
                if not halt and count < goal and wanted - ready >= BATCHES[0]:
                    ask(min(wanted - ready, max(BATCHES[0], ready), BATCHES[1]))
                else:
                    time.sleep(POLL_SECONDS)
