"""The error that reaches the user as one line, without a traceback."""


class PreftuneError(Exception):
    """Something that the user can put right. The message names the cause."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
