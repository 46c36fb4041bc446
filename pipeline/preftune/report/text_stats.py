"""Length, repetition and diversity of replies. In n-grams, a punctuation mark counts as a word."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

WORD = re.compile(r"\w+|[^\w\s]")
SPOKEN_WORD = re.compile(r"\w+(?:['\u2019]\w+)*")
NGRAM_SIZES = (2, 3, 4)


class TextStats(NamedTuple):
    words: float  # mean length
    repetition: float  # share of 2-, 3- and 4-grams that occur earlier in the same reply
    diversity: float  # share of 2-grams, over all the replies, that are distinct
    commonest: float  # share of the replies that equal the most frequent one


def text_stats(replies: Sequence[str]) -> TextStats:
    split = list(map(split_words, replies))
    pairs = [pair for words in split for pair in ngrams(words, 2)]
    return TextStats(
        words=sum(len(SPOKEN_WORD.findall(reply)) for reply in replies) / len(replies),
        repetition=repetition(split),
        diversity=len(set(pairs)) / max(1, len(pairs)),
        commonest=max(Counter(split).values()) / len(split),
    )


def split_words(text: str) -> tuple[str, ...]:
    return tuple(WORD.findall(text.lower()))


def repetition(replies: Iterable[Sequence[Hashable]]) -> float:
    """Of replies given as words or as tokens."""
    within = [ngrams(reply, size) for reply in replies for size in NGRAM_SIZES]
    return sum(len(grams) - len(set(grams)) for grams in within) / max(1, sum(map(len, within)))


def ngrams(words: Sequence[Hashable], size: int) -> list[tuple[Hashable, ...]]:
    return [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
