"""Which samples make a question that is worth a labeler's time."""

from collections.abc import Callable, Sequence

from preftune.errors import PreftuneError
from preftune.labels.store import Question
from preftune.lm.sampling import Reply

MAX_FAILED_PROMPTS = 16


def can_be_shown(candidates: Sequence[Reply]) -> bool:
    return all(reply.is_shown for reply in candidates)


def cut_off(candidates: Sequence[Reply]) -> list[int]:
    return [index for index, reply in enumerate(candidates) if not reply.complete]


def offer_a_choice(candidates: Sequence[Reply]) -> bool:
    return can_be_shown(candidates) and len({reply.text for reply in candidates}) > 1


def first_questions(make: Callable[[int, int], list[Question]], start: int, count: int) -> list[Question]:
    """The first result of `make(position, count)` that is not empty."""
    for position in range(start, start + MAX_FAILED_PROMPTS, count):
        if questions := make(position, count):
            return questions
    raise PreftuneError(
        "the model's replies to a prompt are identical, or have no place to cut. For the first, raise "
        "sampling.temperature. For the second, lower sampling.cut_after or raise sampling.max_tokens"
    )
