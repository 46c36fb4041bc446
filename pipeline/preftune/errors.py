"""The error that reaches the user as one line, without a traceback."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager


class PreftuneError(Exception):
    """Something that the user can put right. The message names the cause."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def explaining_storage(place: object) -> Iterator[None]:
    """A full disk or a refused write, however the library that met it has wrapped it."""
    try:
        yield
    except PreftuneError:
        raise
    except Exception as error:
        # torch.save fails again while it closes the file. safetensors and tokenizers quote Rust's error.
        for cause in filter(None, (error, error.__context__)):
            if isinstance(cause, OSError | sqlite3.DatabaseError) or re.search(r"os error \d", str(cause)):
                raise PreftuneError(f"cannot use {place}: {first_line(cause)}") from error
        raise
