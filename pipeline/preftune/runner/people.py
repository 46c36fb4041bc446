"""People as the labeler: opens the app, and keeps its queue full until enough picks are in."""

import ipaddress
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from preftune.console import progress, say, warn
from preftune.errors import PreftuneError
from preftune.labels.desk import Desk, Task
from preftune.labels.store import Store
from preftune.labels.team import add_known_questions, read_logins
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.runner.watching import Watcher
from preftune_ui.project import Project

PORTS = range(7860, 7960)  # the first free one, so that open pages find a restarted app again
QUESTIONS_AHEAD = 64
SPARE_QUESTIONS = 8  # beyond the target, for skips
BATCHES = (4, 16)  # the fewest and most questions sampled at once: an empty queue should not wait long
POLL_SECONDS, IDLE_POLL_SECONDS = 0.2, 1
GRACE_SECONDS = 20  # at the target, for those who are still reading a question


class People:
    """A context that may be entered again. The app opens when it is first needed and closes at the end."""

    def __init__(self, run: Run, port: int | None = None) -> None:
        app, labels = run.config.app, run.config.labels
        self.run, self.port = run, app.port if port is None else port
        self.logins = read_logins(Path(app.logins)) if app.logins else {}
        if not self.logins and not _is_loopback(app.host):
            raise PreftuneError(
                f"app.host = {app.host!r} lets other machines in, so app.logins must name a file of logins"
            )
        store = Store(run.store.path)
        known = add_known_questions(store, Path(labels.known_answers)) if labels.known_answers else None
        self.desk = Desk(store, None, app.hold_minutes * 60, known, labels.known_share)
        self.url: str | None = None
        self._stack, self._depth = ExitStack(), 0

    def __enter__(self) -> Self:
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._stack.close()
            self.url = None

    def open(self) -> None:
        if self.url:
            return
        run, host, watcher = self.run, self.run.config.app.host, Watcher(self.run)
        listener = self._stack.enter_context(_listen(host, self.port))
        from preftune_ui.server import build_app, serving  # Gradio takes seconds to import

        project = Project(
            run.folder.resolve().name,
            run.config.labeler.instruction,
            self.desk,
            self.logins,
            watcher.status,
            watcher.curves,
            watcher.try_prompt,
            run.config.chat.system,
            watcher.activity,
        )
        self._stack.enter_context(serving(build_app(project, host), listener))
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"The labeling app is at {self.url}", "bold")

    def collect(self, task: Task, ask: Callable[[int], None], pause: int | None = None) -> None:
        """Returns when the task's answers are in, or `pause` of them. `ask(count)` adds questions.

        After a pause, people go on with the spare questions. A halt holds everything.
        """
        self.desk.task, store, was_halted, goal = task, self.run.store, False, pause or task.total
        self.open()
        with progress(
            "Answers", max(1, task.total), min(task.total, store.count_answers(task.counted))
        ) as show:
            while (count := store.count_answers(task.counted)) < goal or (
                not pause and self.desk.is_in_use(GRACE_SECONDS)
            ):
                show(min(count, task.total))
                if (halt := store.halt_reason()) and not was_halted:
                    warn(f"halted by {halt}. To go on: preftune unhalt {self.run.folder}")
                was_halted = bool(halt)
                wanted = min(QUESTIONS_AHEAD, goal - count + SPARE_QUESTIONS)
                ready = store.count_unseen(task.origin, wanted)
                if not halt and count < goal and wanted - ready >= BATCHES[0]:
                    ask(min(wanted - ready, max(BATCHES[0], ready), BATCHES[1]))
                else:
                    time.sleep(POLL_SECONDS)

    def serve_until_interrupted(
        self, task: Callable[[Plan], tuple[Task, Callable[[int], None]]], learn: Callable[[], None]
    ) -> None:
        """The app outlives the target. It collects again for a new round, or if picks are undone.

        `learn` makes the warm start, when that is due before the last answer.
        """
        with self, suppress(KeyboardInterrupt):
            while True:
                while pause := (plan := Plan(self.run)).pause:
                    self.collect(*task(plan), pause)
                    learn()
                self.collect(*task(plan))
                self.run.settle_phase()
                say("All the picks that are due are in. Press Ctrl-C to close the app.")
                plan = Plan(self.run)
                while plan.own_label_count() >= plan.own_labels_due:
                    time.sleep(IDLE_POLL_SECONDS)
                    plan = plan if plan.records == self.run.state.records else Plan(self.run)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    for candidate in [port] if port else PORTS:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, candidate), family=family)
        except OSError as error:
            cause = error.strerror
        else:
            # Connections inherit this. Without it, each reply's body waits 40 ms behind its header.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise PreftuneError(f"cannot serve the app on {host} port {candidate}: {cause}")
