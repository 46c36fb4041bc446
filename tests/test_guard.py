"""The guard's rules, and the intervals that results are given with."""

import random
from statistics import fmean, pstdev

import pytest
from conftest import metrics

from preftune import run_all
from preftune.labels.store import Pick
from preftune.report.intervals import grouped_interval, wilson_interval
from preftune.tuning.health import Health, Verdict, prefer_shorter

LONG = [f"the boat {number} came in late and nobody on the pier said a word" for number in range(32)]
SHORT = [f"boat {number}" for number in range(32)]


def test_wilsons_interval_by_hand():
    assert wilson_interval(0.8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 3.8415 / 23.8415), abs=1e-4)
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)


def test_a_grouped_interval_covers_the_truth_when_prompts_differ():
    rng, covered, naive = random.Random(0), [], []
    for _ in range(400):
        rates = [rng.betavariate(1.4, 0.6) for _ in range(30)]  # 0.7 on average
        groups = [group for group in range(30) for _ in range(10)]
        outcomes = [float(rng.random() < rates[group]) for group in groups]
        for hits, (low, high) in (
            (covered, grouped_interval(outcomes, groups)),
            (naive, wilson_interval(fmean(outcomes), 300)),
        ):
            hits.append(low < 0.7 < high)
    assert fmean(covered) > 0.92
    assert fmean(naive) < 0.75


@pytest.mark.parametrize(
    ("reply", "symptom"),
    [("", "shrank"), ("so good " * 5, "loop"), ("it was a fine day", "one fixed answer")],
)
def test_collapse_is_named(reply, symptom):
    health = Health()
    health.observe(LONG)
    health.observe(LONG)
    assert health.symptom is None
    health.observe([reply] * 32)
    assert symptom in health.symptom


def test_verdicts_by_hand():
    assert Verdict(0.7, 100, 1).under(0.8, 100) == pytest.approx(0.1 / (0.75 * 0.25 * 2 / 100) ** 0.5)
    assert Verdict(0.7, 100, 1, spread=0.4).under(0.8, 400) == pytest.approx(0.1 / 0.4 / 0.0125**0.5)
    assert Verdict(0.7, 100, 1, spread=0.4).lead == pytest.approx(5)

    def after(*shares):
        health = Health()
        return [health.hear(Verdict(share, 100, 2)) for share in shares][-1]

    # The first verdict's alarm is at 2.88 errors under an even share.
    assert [after(share)[0] is None for share in (0.36, 0.35)] == [True, False]
    assert [after(0.8, share) for share in (0.75, 0.7)] == [(None, True), (None, False)]  # 0.8 and 1.6 errors
    # 0.6 is 3.09 errors under one verdict of 0.8, and 3.56 under two. The alarms are at 3.19 and 3.36.
    assert after(0.8, 0.6)[0] is None
    assert (
        "rose to +2.0 while the labeler's choice of the tuned model fell from 80% to 60%"
        in after(0.8, 0.8, 0.6)[0]
    )


def stops(rates, comparisons, checks_a_round, rng):
    """Whether a run goes back, if its true shares are `rates`. Each comparison is a coin toss."""
    health = Health()
    health._text_symptom = lambda earlier, later: None
    for number, rate in enumerate(rates, 1):
        share = rng.binomialvariate(comparisons, rate) / comparisons
        health.check(
            [],
            [],
            Verdict(share, comparisons, 1, (share * (1 - share)) ** 0.5 if checks_a_round > 1 else 0.5),
        )
        if health.has_collapsed or (health.symptom and number % checks_a_round == 0):
            return True
    return False


@pytest.mark.parametrize("rate", [0.5, 0.6, 0.75, 0.9])
@pytest.mark.parametrize(
    ("checks", "comparisons", "checks_a_round", "runs"),
    [(8, 64, 8, 2000), (100, 64, 20, 300), (19, 24, 1, 2000)],
    ids=["a short run", "a long run", "people in 20 rounds"],
)
def test_a_level_run_is_falsely_stopped_less_than_2_in_100_times(
    rate, checks, comparisons, checks_a_round, runs
):
    rng = random.Random(0)
    assert fmean(stops([rate] * checks, comparisons, checks_a_round, rng) for _ in range(runs)) < 0.02


def test_a_real_fall_is_caught():
    rng, rates = random.Random(0), [0.6, 0.75, 0.85, 0.85, 0.8, 0.65, 0.5, 0.45]
    assert fmean(stops(rates, 64, 8, rng) for _ in range(1000)) > 0.95


@pytest.mark.parametrize(
    ("share", "replies", "is_sound"), [(1, SHORT, True), (0.5, SHORT, False), (1, [""] * 32, False)]
)
def test_shorter_replies_are_sound_if_the_labeler_prefers_them_and_they_are_not_empty(
    share, replies, is_sound
):
    health = Health()
    health.observe(LONG)
    health.observe(replies)
    assert health.wants_verdict
    assert health.check(LONG, replies, Verdict(share, 64, 1, pstdev([0, share]))) == is_sound
    health.observe(replies)
    health.observe(replies)
    assert health.has_collapsed != is_sound


def test_peoples_picks_show_a_taste_for_shorter_replies():
    def picks(best):
        return [Pick(f"p{n}", ["a", "bb", "ccc"], best(n)) for n in range(30)]

    assert [prefer_shorter(picks(best)) for best in (lambda n: 0, lambda n: n % 3, lambda n: 2)] == [
        True,
        False,
        False,
    ]


def test_a_taste_for_short_replies_is_learned_to_the_end(make_run):
    def few_words(prompt, reply):
        return -abs(len(reply) - 5)

    settings = {"ppo__episodes": 2560, "ppo__lr": 0.01, "sampling__max_tokens": 24, "ppo__kl_target": 12}
    result = run_all(run := make_run(labeler__function=few_words, reward__function=few_words, **settings))
    assert run.status().problems == []
    assert metrics(run).count("\n") == 80
    assert result.policy.words < 0.25 * result.reference.words
