"""Example replies: a prompt column and a reply column, or `messages` that end with the assistant's turn."""

import re
from typing import Any

from preftune.data.conversations import as_messages, is_messages, pack
from preftune.data.tables import Row, column_key
from preftune.errors import PreftuneError
from preftune.labels.formats.ballot import CANDIDATE_STEMS, PROMPT_NAMES, Columns, Dropped, find_prompt
from preftune.labels.records import Example, tidy_reply

REPLY_NAMES = ("reply", "response", "answer", "completion", "output")
MESSAGES = "messages"
CONTEXT_NAMES = ("input", "context")  # Alpaca's and Dolly's second half of the prompt
# In another column's name, these words tell of a rival reply, or of a verdict on this one.
JUDGING_WORDS = {
    *CANDIDATE_STEMS,
    *("candidates", "responses", "answers", "choice", "choices", "options", "alternative"),
    *("best", "chosen", "rejected", "pick", "winner", "preferred", "preference", "better", "worse", "bad"),
    *("label", "score", "rating", "rank", "helpfulness"),
}
LIKE_A_PICK = re.compile(r"([^\W_]+_)?([a-z]|\d\d?|left|right|first|second)(_one|\.0?)?")  # as a `column_key`


def reply_column(row: Row, columns: Columns) -> str | None:
    """The one that the user named, or else the first with a usual name."""
    usual = (name for name in (MESSAGES, *REPLY_NAMES) if name in row.cells)
    return column_key(columns.reply) or next(usual, None)


def read(row: Row, columns: Columns) -> Example:
    name = reply_column(row, columns) or ""
    value, turns = row.value(name), []
    if not columns.reply:
        _require_no_verdict(row, columns, name)
    if value and is_messages(value):
        *turns, last = value
        if last["role"] != "assistant":
            raise Dropped("the last turn is not the assistant's")
        value = last["content"]
    elif value and name == MESSAGES:
        raise PreftuneError(f"{row.place}: {name!r} is not a list of turns, each with a role and a content")
    if name == MESSAGES:
        return make_example(pack(turns), value)
    prompt = _prompt(row, columns)
    return make_example(pack(as_messages(prompt) + turns) if turns else prompt, value)


def make_example(prompt: str, reply: Any) -> Example:
    if not any(turn["content"].strip() for turn in as_messages(prompt) if turn["role"] != "system"):
        raise Dropped("the prompt is empty")
    if not (reply is None or reply == [] or isinstance(reply, str)):
        raise Dropped("the reply is not text")
    if not (text := tidy_reply(reply or "")):
        raise Dropped("the reply is empty")
    return Example(prompt, text)


def _prompt(row: Row, columns: Columns) -> str:
    if (prompt := find_prompt(row, columns)) is None:
        raise PreftuneError(
            f"{row.place} has no column 'prompt': name it with --prompt. It has: {', '.join(row.cells)}"
        )
    if not columns.prompt and (more := next(filter(row.cells.get, CONTEXT_NAMES), None)):
        first = next(name for name in PROMPT_NAMES if name in row.cells)
        raise PreftuneError(
            f"{row.place}: is {more!r} part of the prompt? Add --prompt {first} --prompt {more} if so, "
            f"or --prompt {first} if not"
        )
    return prompt


def _require_no_verdict(row: Row, columns: Columns, name: str) -> None:
    """A column called `answer` may hold a pick, and a `response` may be one that somebody rated badly."""
    used = {name, "", *(map(column_key, columns.prompt) if columns.prompt else PROMPT_NAMES)}
    others = {column: cell for column, cell in row.cells.items() if column not in used}
    doubts = list(filter(_is_judging, others))
    texts = [text for cell in others.values() for text in (cell if isinstance(cell, list) else [cell])]
    reply = row.cells[name]
    key = column_key(str(reply))
    names_another = key in others or LIKE_A_PICK.fullmatch(key) or (reply and reply in texts)
    if names_another and sum(isinstance(text, str) for text in texts) > 1:
        doubts = list(others)
    if doubts:
        raise PreftuneError(
            f"{row.place} may hold a pick or a rating, since it also has: {', '.join(doubts)}. If each "
            f"{name!r} is a good reply, add --reply {name}. For picks, add --candidate and --best"
        )


def _is_judging(column: str) -> bool:
    words = {word.rstrip("0123456789") for word in column.split("_")}
    return "id" not in words and bool(words & JUDGING_WORDS)
