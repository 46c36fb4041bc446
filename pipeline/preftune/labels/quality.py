"""How each person labels, and how well people agree."""

import json
from collections import Counter, defaultdict
from statistics import fmean, median
from typing import NamedTuple

import krippendorff
import numpy as np
from scipy.stats import binomtest

from preftune.labels.store import KNOWN, PEOPLE, Store

HABIT_SIGNIFICANCE = 0.001


class Person(NamedTuple):
    name: str
    picks: int
    written: int  # of those picks
    passed: int  # skipped, flagged or called all bad
    median_seconds: float
    card_shares: list[float]
    habit: int | None  # a card that they pick more often than chance explains
    known_right: int
    known_asked: int
    excluded: bool


class Agreement(NamedTuple):
    questions: int
    observed: float  # how often two people pick the same candidate
    chance: float
    alpha: float | None  # Krippendorff's; undefined when every pick has the same index


class Flag(NamedTuple):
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
        "SELECT labeler, note, prompt, candidates FROM answers JOIN questions ON questions.id = question"
        " WHERE outcome = 'flag' AND undone_at IS NULL ORDER BY answered_at DESC"
    )
    return [Flag(name, note or "", prompt, json.loads(texts)) for name, note, prompt, texts in rows]


def _person(name: str, answers: list[_Answer], excluded: bool) -> Person:
    written = [answer for answer in answers if answer.is_written]
    on_cards = [answer for answer in answers if not answer.is_written]
    picks = [answer for answer in on_cards if answer.outcome == "pick"]
    known = [answer for answer in on_cards if answer.pool == KNOWN and answer.outcome in ("pick", "all_bad")]
    cards = Counter(pick.card for pick in picks)
    width = max(answer.cards for answer in answers)

    def is_habit(card: int) -> bool:
        chance = fmean(1 / pick.cards if card < pick.cards else 0 for pick in picks)
        test = binomtest(cards[card], len(picks), chance, alternative="greater")
        return test.pvalue * width < HABIT_SIGNIFICANCE

    return Person(
        name,
        picks=sum(pick.pool != KNOWN for pick in picks + written),
        written=sum(reply.pool != KNOWN for reply in written),
        passed=len(on_cards) - len(picks),
        median_seconds=median(answer.seconds for answer in answers),
        card_shares=[cards[card] / max(1, len(picks)) for card in range(width)],
        habit=next((card for card, _ in cards.most_common() if card is not None and is_habit(card)), None),
        known_right=sum(bool(answer.is_marked) for answer in known),
        known_asked=len(known),
        excluded=excluded,
    )
