"""Running text, split at the ends of its sentences."""

import re

SENTENCE_BREAK = re.compile(
    r"""(?:(?<=[.!?])|(?<=[.!?]["'”’)]))(?<!Mr\.)(?<!Ms\.)(?<!Dr\.)(?<!St\.)(?<!Mrs\.) (?=["'“‘(]?[A-Z])"""  # noqa: RUF001
)


def sentences(text: str) -> list[str]:
    return SENTENCE_BREAK.split(" ".join(text.split()))
