"""Views of a reply that need no model, and that a model's states show only dimly.

Stored heads depend on these features and on their order.
"""

import math
import re
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from preftune.data.conversations import as_text

SPELLING_BUCKETS = 1024
SURFACE_VIEWS = [2, 1, 2, 4, SPELLING_BUCKETS]  # sizes: length, word length, repetition, characters, spelling
LONGEST_WORD = 12  # letters that count, or PPO could earn any reward with one endless word


def surface(prompts: Sequence[str], replies: Sequence[str]) -> Tensor:
    known = {prompt: set(_words(as_text(prompt))) for prompt in set(prompts)}
    words = list(map(_words, replies))
    style = list(map(_style, replies, words, map(known.__getitem__, prompts)))
    spelling = torch.zeros(len(replies), SPELLING_BUCKETS)
    for row, own in zip(spelling.numpy(), words, strict=True):
        row[[zlib.crc32(letters.encode()) % SPELLING_BUCKETS for letters in _trigrams(own)]] = 1
    return torch.cat([torch.tensor(style), spelling], dim=1)


def _style(reply: str, words: list[str], prompt_words: set[str]) -> list[float]:
    word_count, tenth = max(1, len(words)), max(1, len(reply)) / 10  # so that the last four vary alike
    return [
        math.log1p(len(reply)),
        math.log1p(len(words)),
        sum(min(len(word), LONGEST_WORD) for word in words) / word_count,
        len(set(words)) / word_count,
        sum(word in prompt_words for word in words) / word_count,
        len(re.findall(r"[^\w\s]", reply)) / tenth,
        sum(map(str.isupper, reply)) / tenth,
        sum(map(str.isdigit, reply)) / tenth,
        float("\n" in reply),
    ]


def _trigrams(words: list[str]) -> set[str]:
    return {f" {word} "[start : start + 3] for word in words for start in range(len(word))}


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
