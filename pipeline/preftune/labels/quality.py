"""How each person labels, and how well people agree."""

__lazy_modules__ = ["krippendorff", "scipy.stats"]  # the first card should not wait for them

import json
from collections import Counter, defaultdict
from statistics import fmean, median
from typing import NamedTuple

import krippendorff
import numpy as np
from scipy.stats import binomtest

from preftune.labels.store import KNOWN, PEOPLE, Store

HABIT_SIGNIFICANCE = 0.001
FEWEST_KNOWN = 3  # to judge a person by


class Person(NamedTuple):
    name: str
    kinds: Counter[str]  # each answer is of one: a `_Answer.kind`
    median_seconds: float
    card_shares: list[float]
    habit: int | None  # a card that they pick more often than chance explains
    known_right: int
    excluded: bool

    @property
    def misses_known(self) -> bool:
        return self.kinds["known"] >= max(FEWEST_KNOWN, 2 * self.known_right)


class Agreement(NamedTuple):
    questions: int
    observed: float  # how often two people pick the same candidate
    chance: float
    alpha: float | None  # Krippendorff's; undefined when every pick has the same index


class Flag(NamedTuple):
    question: int
    labeler: str
    note: str
    prompt: str
    candidates: list[str]


class _Answer(NamedTuple):
    pool: str
    outcome: str
    seconds: float
    card: int | None
    cards: int
    is_marked: bool
    is_written: bool

    @property
    def kind(self) -> str:
        if self.outcome in ("skip", "flag"):
            return self.outcome
        if self.pool not in (PEOPLE, KNOWN):
            return "comparison"
        return "written" if self.is_written else "known" if self.pool == KNOWN else self.outcome


def people(store: Store) -> list[Person]:
    answers = defaultdict(list)
    for name, *cells in store.rows(
        "SELECT labeler, pool, outcome, seconds, (SELECT key FROM json_each(shown_order) WHERE value = best),"
        " json_array_length(shown_order), best IN (SELECT value FROM json_each(marked)), written NOT NULL"
        " FROM answers JOIN questions ON questions.id = question"
        " WHERE ticket NOT NULL AND outcome NOT NULL AND undone_at IS NULL"
    ):
        answers[name].append(_Answer(*cells))
    excluded = store.excluded()
    return [_person(name, answers[name], name in excluded) for name in sorted(answers)]


def agreement(store: Store) -> Agreement | None:
    """Over the training questions with two or more usable picks of a card. None if there are none."""
    rows = store.rows(
        "SELECT json_group_array(best), json_array_length(candidates)"
        " FROM usable JOIN questions ON questions.id = question"
        " WHERE pool = ? AND written IS NULL GROUP BY question HAVING count(*) > 1",
        [PEOPLE],
    )
    if not rows:
        return None
    width = max(size for _, size in rows)
    counts = np.array([np.bincount(json.loads(picks), minlength=width) for picks, _ in rows])
    votes = counts.sum(1)
    observed = ((counts * (counts - 1)).sum(1) / (votes * (votes - 1))).mean()
    alpha = None
    if np.count_nonzero(counts.sum(0)) > 1:
        alpha = float(krippendorff.alpha(value_counts=counts, level_of_measurement="nominal"))
    return Agreement(len(rows), float(observed), fmean(1 / size for _, size in rows), alpha)


def flags(store: Store) -> list[Flag]:
    rows = store.rows(
        "SELECT question, labeler, note, prompt, candidates"
        " FROM answers JOIN questions ON questions.id = question"
        " WHERE outcome = 'flag' AND undone_at IS NULL ORDER BY answered_at DESC"
    )
    return [Flag(id, name, note or "", prompt, json.loads(texts)) for id, name, note, prompt, texts in rows]


def _person(name: str, answers: list[_Answer], excluded: bool) -> Person:
    # A comparison has two cards, which would skew the shares.
    picks = [answer for answer in answers if answer.kind in ("pick", "known") and answer.card is not None]
    cards = Counter(pick.card for pick in picks)
    width = max(answer.cards for answer in answers)

    def is_habit(card: int) -> bool:
        chance = fmean(1 / pick.cards if card < pick.cards else 0 for pick in picks)
        test = binomtest(cards[card], len(picks), chance, alternative="greater")
        return test.pvalue * width < HABIT_SIGNIFICANCE

    return Person(
        name,
        kinds=Counter(answer.kind for answer in answers),
        median_seconds=median(answer.seconds for answer in answers),
        card_shares=[cards[card] / max(1, len(picks)) for card in range(width)],
        habit=next((card for card, _ in cards.most_common() if card is not None and is_habit(card)), None),
        known_right=sum(bool(answer.is_marked) for answer in answers if answer.kind == "known"),
        excluded=excluded,
    )
