"""The commands that keep the app up: for a whole run, for its labeling, and for a folder of runs."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from preftune.console import say
from preftune.data.files import RUN_MARK
from preftune.errors import PreftuneError, first_line
from preftune.run import recipes
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.runner.app.address import SESSIONS, opened, read_team
from preftune.runner.app.controls import hosted
from preftune.runner.app.room import Room
from preftune.runner.app.shelf import Shelf
from preftune.runner.app.worker import Worker
from preftune.runner.commands import check_new, check_startable, collect_answers, run_all
from preftune_ui.project import Site

LOOK_SECONDS = 1


def host_run(run: Run) -> None:
    """Runs every stage, and stays up until Ctrl-C. In a script, it ends once no page is open."""
    check_startable(run)
    _host_one(run, None, run_all, is_patient=sys.stderr.isatty())


def host_labeling(run: Run, port: int | None = None) -> None:
    """Until Ctrl-C. It collects again whenever answers are due, and other processes can run the stages."""
    plan = Plan(run)

    def look(room: Room, worker: Worker) -> None:
        nonlocal plan
        time.sleep(LOOK_SECONDS)
        plan = plan if plan.records == run.state.records and plan.config == run.config else Plan(run)
        if plan.missing_labels() and not worker.failure:
            worker.submit(room, collect_answers)

    with suppress(KeyboardInterrupt):
        _host_one(run, port, collect_answers, True, look)


def host_folder(folder: Path, overrides: recipes.Settings, port: int | None = None) -> None:
    """Until Ctrl-C. The run that was at work when it last stopped goes on."""
    overrides = recipes.from_python(overrides)
    if (folder / RUN_MARK).is_file():
        if overrides:
            raise PreftuneError(
                f"{folder} is a run, and --set is for new ones: change it with `preftune init`"
            )
        return _host_one(Run(folder), port, None, is_patient=True)
    settings, worker = recipes.build_config(overrides).app, Worker()
    team, shelf = read_team(settings, folder), Shelf(folder, worker, overrides)
    if team.logins and not team.owner:
        raise PreftuneError("only the owner can start a run: add --set app.owner=NAME")
    note = folder / SESSIONS / "at-work"
    note.parent.mkdir(parents=True, exist_ok=True)
    with opened(Site(team, shelf.room, shelf), settings, port), suppress(KeyboardInterrupt):
        if (
            note.exists()
            and (room := shelf.room(note.read_text("utf-8")))
            and not room.overview().is_untouched
        ):
            worker.submit(room, run_all)
        while True:
            if name := shelf.busy():
                note.write_text(name, "utf-8")
            else:
                note.unlink(missing_ok=True)
            _step(worker)


def _host_one(
    run: Run,
    port: int | None,
    work: Callable[[Run], object] | None,
    is_patient: bool,
    when_idle: Callable[[Room, Worker], None] = lambda room, worker: None,
) -> None:
    worker, team = Worker(), read_team(run.config.app, run.folder)
    if work:
        check_new(run)
    room = hosted(run, worker)
    site = Site(team, lambda name: room)
    if work:
        worker.submit(room, work)
    with opened(site, run.config.app, port):
        try:
            while True:
                if worker.is_idle:
                    is_stuck = work and worker.failure and not run.store.halt_reason()
                    if not site.is_watched() and (is_stuck or not is_patient):
                        break
                    when_idle(room, worker)
                _step(worker, site.is_watched)
        except KeyboardInterrupt:
            if not worker.is_idle:
                raise
    if worker.failure:
        raise PreftuneError(first_line(worker.failure))


def _step(worker: Worker, is_watched: Callable[[], bool] = lambda: True) -> None:
    was_idle = worker.is_idle
    worker.step()
    if not was_idle and worker.is_idle and is_watched():
        say(f"Stopped: {first_line(worker.failure)}" if worker.failure else "Done for now.")
        say("The app stays up. Press Ctrl-C to close it.")
