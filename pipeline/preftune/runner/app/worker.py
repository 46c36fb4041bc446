"""Does the app's long jobs, one at a time: two models at once could exhaust the memory."""

import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from preftune.errors import PreftuneError
from preftune.labels.brake import Paused
from preftune.run.opening import Run
from preftune.runner.app.room import Room

IDLE_SECONDS = 0.2


class Job(NamedTuple):
    room: Room
    work: Callable[[Run], object]


class Worker:
    """Jobs come from any thread, and run in the one that calls `step`. A new job pauses those before it."""

    def __init__(self) -> None:
        self.failure: Exception | None = None  # of the last job
        self._jobs: list[Job] = []
        self._halted: Job | None = None
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def is_busy_with(self, room: Room) -> bool:
        return any(job.room is room for job in list(self._jobs))

    def submit(self, room: Room, work: Callable[[Run], object]) -> None:
        with self._lock:
            if self._jobs:
                self._jobs[0].room.run.pause.set()
            self._jobs.append(Job(room, work))
            self._halted = None

    def step(self) -> None:
        """The next job, or else a short wait. One that a halt stopped goes on when that is lifted."""
        if (halted := self._halted) and not halted.room.desk.store.halt_reason():
            self.submit(*halted)
        if self.is_idle:
            time.sleep(IDLE_SECONDS)
            return
        with self._lock:
            room, _ = job = self._jobs[0]
            (room.run.pause.set if len(self._jobs) > 1 else room.run.pause.clear)()
        self._attempt(job)
        with self._lock:
            del self._jobs[0]
            is_halted = self.failure and room.desk.store.halt_reason() and not self._jobs
            self._halted = job if is_halted else None

    def _attempt(self, job: Job) -> None:
        room, self.failure = job.room, None
        try:
            try:
                job.work(room.run)
            except Paused:
                room.run.settle_phase()
            room.offer_questions()
        except Exception as error:  # the app must outlive it, to say what happened
            if not isinstance(error, PreftuneError):
                traceback.print_exception(error)
            if not room.run.is_locked():
                room.run.store_failure(error)
            self.failure, room.desk.task = error.with_traceback(None), None  # its frames hold the models
