"""Any two models, judged blind by the run's labeler on its held-out prompts."""

from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from preftune.config import Config
from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.lm.base import Source
from preftune.lm.contest import Contest, judged_by_people
from preftune.lm.sampling import Sampler
from preftune.results import Comparison
from preftune.run import recipes
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.run.versions import Versions
from preftune.runner import models
from preftune.runner.keeping import version_source
from preftune.runner.steps import Runner

UNTUNED = "untuned"
Name = int | str | Path


class Contender(NamedTuple):
    identity: str  # of what it would write, so that people are not asked about the same two models again
    config: Config
    model: Source | int  # a version has to be written out first


def compare(run: Run, first: Name, second: Name, port: int | None = None) -> Comparison:
    """The first one's wins. Each is a version's number, "untuned" or a model's folder."""
    runner = Runner(run, port)
    with runner.working(), TemporaryDirectory(prefix=".preftune-", dir=run.folder) as scratch:
        runner.prompts()
        plan, given = Plan(run), [_contender(run, name) for name in (first, second)]
        if given[0].identity == given[1].identity:
            raise PreftuneError(f"{first} and {second} are the same model")
        ordered = sorted(given, key=attrgetter("identity"))  # so that either order asks the same questions
        task = plan.comparison(*(contender.identity for contender in ordered))
        prompts = run.prompts.held_out[: run.config.eval.prompts]
        contest = Contest(run.config, prompts, *(_load(run, each, Path(scratch)) for each in ordered))
        if runner.judge:
            result = contest.judged_by(runner.judge, *(side.texts for side in contest.draw()))
        else:
            runner.collect_comparisons(contest, task)
            result = judged_by_people(run.store.answers(task.counted))
    if ordered == given:
        return result
    low, high = result.win_rate_ci
    return result.but(win_rate=1 - result.win_rate, win_rate_ci=(1 - high, 1 - low))


def _contender(run: Run, name: Name) -> Contender:
    """A version keeps the settings that it was made with. Other models get the run's."""
    config, model = run.config, Source(str(Path(str(name)).expanduser().resolve()))
    if not isinstance(name, Path) and str(name).isdecimal():
        manifest = Versions(run).manifest(int(name))
        here = {key: getattr(config, key) for key in ("device", "memory")}
        config = recipes.build_config(manifest.saved.at(run.folder)).model_copy(update=here)
        return Contender(digest(manifest.tuning.weights, config.serving_temperature), config, int(name))
    if name == UNTUNED:
        model = models.untuned(run)
    elif not Path(model.name).is_dir():
        raise PreftuneError(f"{name} is neither a version's number, {UNTUNED!r} nor a model's folder")
    files = [run.hasher.setting("model", str(part)) for part in model if part]
    settings = config.chat, config.sampling.model_dump(exclude={"batch"}), config.serving_temperature
    return Contender(digest(files, settings), config, model)


def _load(run: Run, contender: Contender, scratch: Path) -> Sampler:
    _, config, model = contender
    if isinstance(model, int):
        model = version_source(run, Versions(run).manifest(model), scratch / str(model))
    return Sampler.serving(config, model)
