"""What a reward model learns from: picks, and contrasts that are made from the other kinds of answer."""

import random
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from preftune.labels.store import Example, Pick, Rejection


class Contrast(NamedTuple):
    """A good reply to `prompt`, which should beat its rivals as replies to `rivals_prompt`."""

    prompt: str
    candidates: Sequence[str]  # the good one first
    rivals_prompt: str
    best: int = 0


Lesson = Pick | Contrast


def prompts_of(lesson: Lesson) -> list[str]:
    """One for each candidate."""
    rivals = lesson.rivals_prompt if isinstance(lesson, Contrast) else lesson.prompt
    return [lesson.prompt, *[rivals] * (len(lesson.candidates) - 1)]


def is_a_test(lesson: Lesson) -> bool:
    """Only picks among sampled replies say how good a reward model is. The rest are too easy."""
    return isinstance(lesson, Pick) and not lesson.written


def informative(picks: Sequence[Pick]) -> list[Pick]:
    """Merge identical candidates, and drop the questions that then offer no choice."""
    merged = [(pick, list(dict.fromkeys(pick.candidates))) for pick in picks]
    return [
        Pick(pick.prompt, texts, texts.index(pick.candidates[pick.best]), written=pick.written)
        for pick, texts in merged
        if len(texts) > 1
    ]


def against_samples(examples: Sequence[Example], samples: Sequence[Sequence[str]]) -> list[Contrast]:
    """An example reply beats what the model writes for its prompt."""
    pairs = zip(examples, samples, strict=True)
    texts = [(prompt, list(dict.fromkeys([reply, *drawn]))) for (prompt, reply), drawn in pairs]
    return [Contrast(prompt, candidates, prompt) for prompt, candidates in texts if len(candidates) > 1]


def against_rejected(good: Sequence[Example], rejections: Sequence[Rejection], seed: int) -> list[Contrast]:
    """Replies that were all bad lose to an accepted one, unless their prompt has an accepted reply too."""
    answered = {prompt for prompt, _ in good}
    anchors = cycle(_shuffled(good, seed))
    return [
        Contrast(prompt, [reply, *dict.fromkeys(rejection.candidates)], rejection.prompt)
        for rejection, (prompt, reply) in zip(rejections, anchors, strict=False)
        if rejection.prompt not in answered
    ]


def against_other_prompts(good: Sequence[Example], seed: int) -> list[Contrast]:
    """A good reply beats itself as the reply to another prompt. Only its relevance tells the two apart."""
    order = _shuffled(good, seed)
    return [
        Contrast(prompt, [reply, reply], other.prompt)
        for (prompt, reply), other in zip(order, order[1:] + order[:1], strict=True)
        if prompt != other.prompt
    ]


def _shuffled(examples: Sequence[Example], seed: int) -> list[Example]:
    return random.Random(seed).sample(examples, len(examples))
