"""The label files of Ziegler et al. 2019, which hold GPT-2's token ids."""

from functools import cache
from typing import Any

from preftune.data.tables import Row
from preftune.errors import PreftuneError, first_line
from preftune.labels.formats.ballot import Ballot, Columns, Index, Vote

TOKENIZER, PADDING = "openai-community/gpt2", 50259


def read(row: Row, columns: Columns) -> Ballot:
    def text(name: str) -> str:
        tokens = [token for token in row.value(name) if token != PADDING]
        if not all(type(token) is int and 0 <= token < PADDING for token in tokens):
            raise PreftuneError(f"{row.place}: {name!r} is not a list of GPT-2 token ids")
        return load_tokenizer().decode(tokens, skip_special_tokens=False)

    names = sorted(name for name in row.cells if name.startswith("sample"))
    return Ballot(text("query"), [*map(text, names)], [Vote(Index(row.value("best")))])


@cache
def load_tokenizer() -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_pretrained(TOKENIZER)
    except Exception as error:  # the hub and tokenizers share no base class
        raise PreftuneError(f"cannot load the tokenizer of {TOKENIZER}: {first_line(error)}") from error
