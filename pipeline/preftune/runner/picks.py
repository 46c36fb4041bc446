"""A run's picks, in from a file and out to one."""

import random
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from preftune.data.files import RUN_MARK, replacing
from preftune.digest import file_digest
from preftune.errors import PreftuneError, explaining_storage
from preftune.labels.export import write_picks
from preftune.labels.formats.ballot import Columns
from preftune.labels.importing import import_labels
from preftune.labels.reading import Reading
from preftune.labels.records import IMPORTED, Answer, Question
from preftune.run.folder import GIVEN, OUTPUTS
from preftune.run.opening import Run
from preftune.run.plan import Plan


class Exported(NamedTuple):
    rows: int
    unused: int  # answers that the store holds and the file does not
    choiceless: int  # picks that gave no pair, since their candidates are identical
    rejections: int  # "all bad" answers: among the rows or, for pairs, left out
    examples: int  # likewise


def import_picks(
    run: Run, file: str | Path, columns: Columns | None = None, replace: bool = False
) -> Reading:
    """All of them or none, and none twice. With `replace`, they correct other answers to their questions."""
    with explaining_storage(run.folder):
        pools = [chosen.pool for chosen in Plan(run).own_selections]
        reading = import_labels(run.store, Path(file), columns or Columns(), pools, replace)
        run.settle_phase()
    return reading


def export_picks(
    run: Run, file: str | Path, pairs: bool = False, everything: bool = False, force: bool = False
) -> Exported:
    """The answers in use or, with `everything`, all that were not undone. `force` replaces any other file."""
    store, plan = run.store, Plan(run)
    held_picks, held_rejections, examples = store.all_picks(), store.all_rejections(), store.examples()
    if everything:
        picks, rejections = held_picks, held_rejections
    else:
        picks, rejections = plan.picks, store.rejections(IMPORTED)
        rejections += store.rejections(plan.labeling.counted) if plan.by_people else []
    chat = bool(plan.records.prompts and plan.records.prompts.result.chat)
    rows = _write(run, Path(file), [*picks, *rejections, *examples], force, pairs, chat)
    unused = len(held_picks) - len(picks) + (0 if pairs else len(held_rejections) - len(rejections))
    choiceless = sum(pairs and len({*pick.candidates}) < 2 for pick in picks)
    return Exported(rows, unused, choiceless, len(rejections), len(examples))


def export_questions(run: Run, file: str | Path, force: bool = False) -> int:
    """Those that are sampled and unanswered, with `best` left empty for a labeler elsewhere."""
    if not (questions := run.store.open_questions(Plan(run).origin)):
        raise PreftuneError(f"there are no unanswered questions: `preftune sample {run.folder}` makes them")
    return _write(run, Path(file), list(map(_shuffled, questions.values())), force)


def _shuffled(question: Question) -> Question:
    """A candidate's place would tell which model wrote it."""
    count = len(question.candidates)
    order = random.Random(question.position).sample(range(count), count)
    candidates = [question.candidates[index] for index in order]
    return question._replace(candidates=candidates, cut=sorted(map(order.index, question.cut)))


def _write(
    run: Run,
    path: Path,
    rows: Sequence[Answer | Question],
    force: bool,
    pairs: bool = False,
    chat: bool = False,
) -> int:
    own_files = (run.folder.resolve() / name for name in (*OUTPUTS, GIVEN, RUN_MARK))
    if any(map(path.resolve().is_relative_to, own_files)):
        raise PreftuneError(f"cannot export to {path}: it is one of the run's own files")
    if not path.parent.is_dir():
        raise PreftuneError(f"cannot export to {path}: there is no folder {path.parent}")
    with explaining_storage(path), replacing(path) as partial:
        count = write_picks(rows, partial, path.suffix.lower(), pairs, chat)
        written = file_digest(partial)
        is_other = path.exists() and (old := file_digest(path)) != written and not run.store.has_exported(old)
        if is_other and not force:
            raise PreftuneError(f"{path} exists and is not an export of this run: add --force to replace it")
    with suppress(sqlite3.OperationalError):  # a run that cannot be written to can still be exported
        run.store.note_export(written)
    return count
