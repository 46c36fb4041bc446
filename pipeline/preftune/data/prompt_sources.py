"""Where prompts come from: shipped openings, files, folders and Hub data sets."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import preftune_recipes
from preftune.config import Prompts
from preftune.data.files import RUN_MARK, read_text, suffix
from preftune.data.tables import TABLE_SUFFIXES, Row, checked_rows, read_rows
from preftune.errors import PreftuneError, first_line

SHIPPED = {path.stem: path for path in preftune_recipes.FOLDER.glob("*.txt")}
HUB_PREFIX = "hub:"
SUFFIXES = (".txt", *TABLE_SUFFIXES)


class Text(NamedTuple):
    prompt: str
    references: Sequence[str] = ()


def is_local(source: str) -> bool:
    return bool(source) and source not in SHIPPED and not source.startswith(HUB_PREFIX)


def source_files(source: str) -> list[Path]:
    """Empty for a Hub data set, and for a path that holds nothing to read."""
    if not is_local(source):
        return [SHIPPED[source]] if source in SHIPPED else []
    path = Path(source)
    if not path.is_dir():
        return [path] if path.exists() else []
    files = []
    for folder, inner, names in path.walk():
        # A run that lies inside the folder would otherwise read its own outputs.
        inner[:] = [name for name in inner if name[0] != "." and not (folder / name / RUN_MARK).exists()]
        files += [folder / name for name in names if name[0] != "." and suffix(Path(name)) in SUFFIXES]
    return sorted(filter(Path.is_file, files))


def require_source(source: str) -> None:
    if not source:
        raise PreftuneError("this recipe needs your prompts: add --set prompts.source=FILE_OR_FOLDER")
    if is_local(source) and not source_files(source):
        if Path(source).is_dir():
            raise PreftuneError(f"prompts.source: {source} has no {', '.join(SUFFIXES)} file")
        raise PreftuneError(
            f"prompts.source: {source} does not exist (a Hub data set is written {HUB_PREFIX}OWNER/NAME)"
        )


def read_texts(settings: Prompts) -> Iterator[Text]:
    """Each row's text. A text file gives its lines, or in `passages` mode all of itself."""
    require_source(settings.source)
    if settings.source.startswith(HUB_PREFIX):
        yield from (_text(row, settings) for row in _hub_rows(settings))
    for path in source_files(settings.source):
        if suffix(path) in TABLE_SUFFIXES:
            yield from (_text(row, settings) for row in read_rows(path, settings.column))
        elif suffix(path) not in (".txt", ".md", ""):
            raise PreftuneError(f"cannot read prompts from {path}: use one of {', '.join(SUFFIXES)}")
        elif settings.mode == "passages":
            yield Text(read_text(path))
        else:
            lines = enumerate(re.split(r"\r\n?|\n", read_text(path)), 1)
            rows = checked_rows(path, ((number, {"line": line}) for number, line in lines if line))
            yield from (Text(row.cells["line"]) for row in rows)


def _text(row: Row, settings: Prompts) -> Text:
    references = row.texts(settings.reference) if settings.reference else []
    return Text(row.prompt(settings.column), [text for text in references if text.strip()])


def _hub_rows(settings: Prompts) -> Iterator[Row]:
    from datasets import load_dataset  # slow to import, and only this source needs it

    name = settings.source.removeprefix(HUB_PREFIX)
    try:
        stream = load_dataset(name, settings.subset or None, split=settings.split, streaming=True)
        rows = list(islice(stream, settings.limit))
    except Exception as error:  # network, format and split errors share no base class
        raise PreftuneError(f"cannot load the data set {name!r}: {first_line(error)}") from error
    return checked_rows(name, enumerate(rows, 1))
