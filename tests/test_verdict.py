"""The report's opening follows from the evidence."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preftune.lm.loading import load_tokenizer
from preftune.report.summary import describe_curve
from preftune.report.text_stats import text_stats
from preftune.report.verdict import verdict
from preftune.results import Evaluation, RewardResult, TextFigures, TuningResult
from preftune.run.recipes import build_config

TEXT = TextFigures(words=9, repetition=0, diversity=0.6, commonest=0.1, complete=1)
WON = Evaluation(
    win_rate=0.8,
    win_rate_ci=(0.7, 0.9),
    judge="people",
    judged=64,
    kl=7,
    prompts=64,
    policy=TEXT,
    reference=TEXT,
    samples=[],
)
LEVEL = WON.but(win_rate=0.51, win_rate_ci=(0.4, 0.62))
REWARD = RewardResult.model_construct(
    beats_chance=True, is_still_learning=False, curve=[(40, 0.4), (80, 0.5)]
)
TUNING = TuningResult(episodes=256, problems=[])


@pytest.mark.parametrize(
    ("result", "reward", "outcome", "step"),
    [
        (WON, REWARD, "It worked", "use the model"),
        (WON, REWARD.but(is_still_learning=True), "It worked", "raise labels.total"),
        (WON.but(policy=TEXT.but(complete=0.2)), REWARD, "It worked", "80% of the replies were cut off"),
        (
            WON.but(policy=TEXT.but(diversity=0.3)),
            REWARD,
            "It worked",
            "only 50% of the untuned model's variety",
        ),
        (LEVEL, REWARD.but(beats_chance=False), "It is not clear", "write replies"),
        (LEVEL.but(win_rate=0.6), REWARD, "It is not clear", "eval.comparisons"),
        (LEVEL.but(kl=1), REWARD, "It is not clear", "ppo.episodes"),
        (LEVEL, REWARD, "It is not clear", "labels.rounds"),
        (WON.but(win_rate=0, win_rate_ci=(0, 0.1)), REWARD, "It made the model worse", "Lower ppo.kl_target"),
    ],
)
def test_the_outcome_and_the_next_step(result, reward, outcome, step):
    said = verdict(build_config({}), True, reward, TUNING, result)
    assert said.outcome.startswith(outcome)
    assert step in said.next_step
    assert f"between {result.win_rate_ci[0]:.0%} and {result.win_rate_ci[1]:.0%}" in said.certainty


def test_more_labels_are_not_advised_when_accuracy_stood_still():
    flat = REWARD.but(is_still_learning=True, curve=[(40, 0.508), (80, 0.512)])
    assert describe_curve(flat).startswith("It is not clear")
    assert "labels" not in verdict(build_config({}), True, flat, TUNING, WON).next_step


def test_words_are_counted_as_a_reader_would():
    assert text_stats(["Well... it's 5 o'clock!?", "--- ***"]).words == 2


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 399), min_size=1, max_size=12))
def test_a_reply_has_no_more_words_than_tokens(tiny, tokens):
    assert text_stats([load_tokenizer(tiny).decode(tokens)]).words <= len(tokens)
