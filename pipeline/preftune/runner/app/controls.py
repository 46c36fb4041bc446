"""What the owner can have done to a run from the app, and when."""

from collections.abc import Callable, Mapping

from preftune.errors import PreftuneError
from preftune.run import recipes
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.runner.app.room import Room, make_desk
from preftune.runner.app.worker import Worker
from preftune.runner.commands import finish, restore, run_all
from preftune_ui.project import Offer


def hosted(run: Run, worker: Worker) -> Room:
    """From now on, the run's questions go to this room and not to an app of its own."""
    run.desk = make_desk(run)
    room = Room(run, run.desk)
    room.controls = RunControls(room, worker)
    if (phase := run.stored_phase) and phase.name == "finished" and not run.is_locked():
        run.settle_phase()  # a file may have been edited since
    room.offer_questions()
    return room


class RunControls:
    def __init__(self, room: Room, worker: Worker) -> None:
        self.room, self.worker = room, worker

    def is_busy(self) -> bool:
        return self.worker.is_busy_with(self.room)

    def offers(self) -> set[Offer]:
        """Only what would work now."""
        phase, is_working = self.room.now()
        if phase.name == "halted" or (is_working and not self.is_busy()):  # then another process has it
            return set()
        if is_working and phase.name == "training":
            return {"finish"} if phase.stage == "ppo" and phase.step else set()
        offers: set[Offer] = {"change", "restore"}
        if phase.name == "finished":
            return offers
        if not is_working:
            offers.add("go on")
        has_tuned = phase.round > 1 if is_working else _can_finish(Plan(self.room.open()))
        if has_tuned and phase.name != "comparing":
            offers.add("finish")
        return offers

    def go_on(self) -> None:
        self._submit("go on", lambda run: None)

    def change(self, settings: Mapping[str, object]) -> None:
        saved = self.room.run.saved.settings
        recipes.build_config(saved | dict(settings))
        if settings.items() <= saved.items() and self.room.now().phase.name == "finished":
            raise PreftuneError("these settings would give the same model: change one, such as the seed")
        self._submit("change", lambda run: run.change(settings))

    def finish(self) -> None:
        self._submit("finish", finish)

    def restore(self, number: int) -> None:
        if number not in (version.number for version in self.room.open().versions()):
            raise PreftuneError(f"there is no version {number}")
        self._submit("restore", lambda run: restore(run, number))

    def _submit(self, offer: Offer, first: Callable[[Run], object]) -> None:
        if offer not in self.offers():
            raise PreftuneError("the run has moved on since this page was drawn")

        def work(run: Run) -> None:
            if offer != "go on":
                self.room.desk.task = None
            run.settle_phase()
            first(run)
            if offer != "restore":
                self.room.offer_questions()
                run_all(run)
                run.settle_phase()

        self.worker.submit(self.room, work)


def _can_finish(plan: Plan) -> bool:
    return bool((plan.unfinished and plan.resumable) or (plan.progress and plan.next_round))
