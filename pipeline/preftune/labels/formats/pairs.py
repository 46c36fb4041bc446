"""`chosen` and `rejected`: TRL's preference formats, hh-rlhf, and binarized UltraFeedback."""

from preftune.data.conversations import Messages, is_messages, pack
from preftune.data.tables import Row
from preftune.labels.formats.ballot import (
    TIE,
    Ballot,
    Columns,
    Dropped,
    Index,
    Vote,
    find_prompt,
    split_shared,
)


def read(row: Row, columns: Columns) -> Ballot:
    sides, prompt = [row.value("chosen"), row.value("rejected")], find_prompt(row, columns)
    if (score := row.cells.get("score_chosen")) and score == row.cells.get("score_rejected"):
        raise Dropped(TIE)
    if all(side and is_messages(side) for side in sides):
        shared, sides = _split_turns(*sides)
        prompt = _join(row.cells.get("prompt"), prompt or "", shared)
    elif not all(isinstance(side, str) for side in sides):
        raise Dropped("a candidate is not text")
    elif not prompt:
        prompt, sides = split_shared(sides)
    return Ballot(prompt, sides, [Vote(Index(0))])


def _split_turns(chosen: Messages, rejected: Messages) -> tuple[Messages, list[str]]:
    if pack(chosen[:-1]) != pack(rejected[:-1]):
        raise Dropped("the conversations differ before their last turn")
    if {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
        raise Dropped("the last turn is not the assistant's")
    return chosen[:-1], [chosen[-1]["content"], rejected[-1]["content"]]


def _join(given: object, prompt: str, shared: Messages) -> str:
    """The prompt appears once, whether it is given apart, inside the messages, or both."""
    if not shared:
        return prompt
    if isinstance(given, list) and is_messages(given) and pack(shared[: len(given)]) != pack(given):
        return pack(given + shared)
    return pack(shared)
