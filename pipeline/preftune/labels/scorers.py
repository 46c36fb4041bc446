"""Anything that gives replies a number: a classifier, a function, a reward model."""

import math
import random
import reprlib
from collections.abc import Callable, Sequence
from itertools import product
from statistics import fmean

from preftune.errors import PreftuneError

Scorer = Callable[[Sequence[str], Sequence[str]], list[float]]  # a prompt for each reply

_short = reprlib.Repr()
_short.maxstring = 120


def describe_sample(prompt: str, reply: str) -> str:
    return f"the reply {_short.repr(reply)} to {_short.repr(prompt)}"


def score_groups(
    scorer: Scorer, prompts: Sequence[str], groups: Sequence[Sequence[str]]
) -> list[list[float]]:
    """Scores for each prompt's replies, in one call. All are finite."""
    flat_prompts = [prompt for prompt, group in zip(prompts, groups, strict=True) for _ in group]
    flat_replies = [reply for group in groups for reply in group]
    scores = scorer(flat_prompts, flat_replies) if flat_replies else []
    for prompt, reply, score in zip(flat_prompts, flat_replies, scores, strict=True):
        if not math.isfinite(score):
            raise PreftuneError(f"the score is {score} for {describe_sample(prompt, reply)}")
    remaining = iter(scores)
    return [[next(remaining) for _ in group] for group in groups]


def pick_best(scores: Sequence[float], seed: int) -> int:
    """Ties are drawn by lot."""
    return random.Random(seed).choice([index for index, score in enumerate(scores) if score == max(scores)])


def win_shares(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> list[float]:
    """On each prompt, every one of our scores meets every one of theirs. A tie is half a win."""
    return [
        fmean((a > b) + (a == b) / 2 for a, b in product(*pair)) for pair in zip(ours, theirs, strict=True)
    ]
