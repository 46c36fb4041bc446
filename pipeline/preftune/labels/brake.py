"""What stops long work at its next safe point: a labeler's halt, or the app's wish to do something else."""

import threading
from typing import NamedTuple

from preftune.labels.store import Store


class Paused(BaseException):
    """Like Ctrl-C, it is no failure, and the work goes on when it is started again."""


class Brake(NamedTuple):
    store: Store
    pause: threading.Event

    @property
    def is_on(self) -> bool:
        return self.pause.is_set() or bool(self.store.halt_reason())

    def check(self) -> None:
        self.check_pause()
        self.store.require_not_halted()

    def check_pause(self) -> None:
        if self.pause.is_set():
            raise Paused
