"""What a user can ask of a run. The command line and the Python API both come here."""

# A run with nothing to do, or with no prompts, never waits for torch.
__lazy_modules__ = ["preftune.runner.estimate.costs", "preftune.runner.keeping", "preftune.runner.tuning"]

from contextlib import ExitStack

from preftune.console import say, warn
from preftune.errors import PreftuneError, explaining_storage
from preftune.report.summary import describe_other_instructions
from preftune.results import Estimate, Evaluation, Version
from preftune.run.needs import OPERATIONAL, Stage
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.run.status import COMMANDS, NOT_RUN, other_instructions, outdated, require_prompts
from preftune.run.versions import Versions
from preftune.runner.estimate.costs import estimate_costs
from preftune.runner.keeping import bring_back, secure_current
from preftune.runner.steps import Runner
from preftune.runner.tuning import keep_unfinished, set_aside_unfinished


def run_all(run: Run) -> Evaluation:
    """Runs the stages that are out of date, having said which and why. Returns what eval.json holds."""
    if not run.status().next:
        return run.read("eval.json", Evaluation)
    check_startable(run)
    runner = Runner(run)
    with runner.working(), ExitStack() as stack:
        if due := _prepare(runner, announce=True):
            runner.check_ahead(due)
            if not runner.judge:  # the app stays open through training, so that people can watch it
                stack.enter_context(runner.people).open()
            runner.warm_start()
            while True:
                runner.label()
                runner.reward()
                runner.ppo()
                if not Plan(run).scheduled_round:
                    break
            runner.eval()
    return run.read("eval.json", Evaluation)


def run_stage(run: Run, stage: str, port: int | None = None) -> None:
    """One of sample, label, reward, ppo and eval, if it is out of date. `port` is the app's."""
    if stage not in COMMANDS:
        raise PreftuneError(f"there is no stage {stage!r}: choose from {', '.join(COMMANDS)}")
    runner = Runner(run, port)
    with runner.working():
        _prepare_for(runner, stage)
        getattr(runner, stage)()


def estimate(run: Run) -> Estimate:
    """The time, memory and disk that each remaining stage will take on this machine."""
    with explaining_storage(run.folder):
        run.reload()
        if outdated(Plan(run), "prompts"):
            with (runner := Runner(run)).working():
                runner.prompts()
        return estimate_costs(run)


def check_startable(run: Run) -> None:
    with explaining_storage(run.folder):
        require_prompts(Plan(run))
        run.store.require_not_halted()


def check_new(run: Run) -> None:
    """A run that could not succeed should say so before it asks anyone to open the app."""
    if not run.state.records.prompts:
        with (runner := Runner(run)).working():
            runner.check_ahead(runner.prepare())


def collect_answers(run: Run) -> None:
    """From people, without holding the run: other stages can run meanwhile."""
    runner, plan = Runner(run), Plan(run)
    is_ready = not outdated(plan, "prompts") and not outdated(plan, "warm_start")
    if not (
        is_ready
        and (plan.records.reward or plan.own_label_count() or plan.store.count_questions(plan.origin))
    ):
        with runner.working():
            _prepare_for(runner, "label")
    while runner.people.are_needed(plan := Plan(run)):
        if not run.is_locked():
            run.settle_phase()
        runner.ask_people(plan)
        if plan.pause:
            with runner.working():
                runner.warm_start()
    run.settle_phase()
    say("All the answers that are due are in.")


def finish(run: Run) -> Version:
    """Ends tuning at the last checkpoint, and exports that. Evaluation is then the only stage left."""
    with Runner(run).working():
        plan = Plan(run)
        if checkpoint := plan.unfinished:
            if reasons := plan.obstacles(checkpoint.course, any_length=True):
                raise PreftuneError(
                    f"the checkpoint is not for these settings ({reasons[0]}): change them back"
                )
            record = keep_unfinished(run, checkpoint, is_current=True)
        elif plan.records.ppo and not plan.obstacles(plan.records.ppo.course, any_length=True):
            record = plan.records.ppo
        else:
            raise PreftuneError(
                "nothing has been tuned with these settings: there is no checkpoint to end at"
            )
        run.commit(run.state.with_records(ppo=record.but(closed=plan.closing)))
        secure_current(run)
    return _current(run)


def restore(run: Run, number: int) -> Version:
    """Puts a version back in policy/, with its settings, its reward model and its results."""
    with Runner(run).working():
        manifest = Versions(run).manifest(number)
        set_aside_unfinished(run, even_if_resumable=True)
        secure_current(run)
        here = {key: value for key, value in run.saved.settings.items() if key in OPERATIONAL}
        with run.scratch() as out:
            state = bring_back(run, manifest, manifest.records, out)
            run.commit(run.write_settings(manifest.saved.at(run.folder) | here, out, state))
    say(f"Version {number} is back in {run.folder / 'policy'}")
    return _current(run)


def _prepare(runner: Runner, announce: bool = False) -> dict[Stage, str]:
    """Quick steps come first, since they decide what else is due."""
    run = runner.run
    is_rerun = bool(run.state.records.prompts)
    if is_rerun and announce and (reasons := outdated(Plan(run), "prompts")):
        say(f"Reading the prompts again: {'; '.join(reasons)}")
    due = runner.prepare()
    if is_rerun and announce:
        for stage, reason in due.items():
            say(f"Will run {stage}" + f": {reason}" * (reason != NOT_RUN))
    if count := other_instructions(Plan(run)):
        warn(describe_other_instructions(count, run.config.labels.mix_instructions))
    return due


def _prepare_for(runner: Runner, stage: str) -> None:
    due = _prepare(runner)
    if stage in ("sample", "label") and "label" in due:
        runner.check_ahead(due)
    runner.warm_start()


def _current(run: Run) -> Version:
    return next(version for version in run.versions() if version.is_current)
