"""What PPO maximises, beyond the reward: whole replies, and varied ones."""

from statistics import fmean

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_tuner import finish, make_tuner

from preftune.tuning.scoring import demote_incomplete, sameness


def test_a_cut_off_reply_goes_under_the_worst_whole_one_by_hand():
    scores, complete = (
        torch.tensor([[3.0, 1, 2], [-4, 1, 2], [3, 1, 2]]),
        torch.tensor([[0, 1, 1], [0, 1, 1], [0, 0, 0]]),
    )
    assert demote_incomplete(scores, complete.bool(), 1).tolist() == [[0, 1, 2], [-5, 1, 2], [2, 0, 1]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(-9, 9, width=32), st.booleans()), min_size=1), st.booleans())
def test_a_cut_off_reply_is_never_favoured(replies, has_siblings):
    scores, complete = (
        torch.tensor(column).view((1, -1) if has_siblings else (-1, 1))
        for column in zip(*replies, strict=True)
    )
    final = demote_incomplete(scores, complete, 0)
    assert final[complete].equal(scores[complete])
    assert (final[~complete][:, None] <= final[complete]).all()


def test_a_chat_model_learns_to_end_its_replies_even_when_the_reward_likes_them_long(teachable):
    def length(prompts, replies):
        return [float(len(reply)) for reply in replies]

    tuner = make_tuner(teachable, length, batch=32, episodes=960, lr=0.01)
    tuner.policy.head.bias[tuner.policy.end_tokens] += 3  # so that it sometimes does
    shares = [batch["complete"] for batch in finish(tuner).history]
    assert fmean(shares[-4:]) > fmean(shares[:4]) + 0.3


def test_sameness_by_hand():
    assert sameness(["a b c", "A b d d", "x"], ["d d"]) == pytest.approx([1 / 2, 2 / 3, 1])


def test_the_sameness_penalty_keeps_the_variety_that_a_reward_would_lose(tiny):
    def alike(prompts, replies):
        return [float(len(reply.split())) for reply in replies]

    def variety(penalty):
        free = {"beta": 0, "adaptive_beta": False, "kl_limit": 999, "repetition_penalty": 0}
        tuner = make_tuner(tiny, alike, episodes=960, lr=0.03, sameness_penalty=penalty, **free)
        return fmean(batch["diversity"] for batch in finish(tuner).history[-5:])

    assert variety(20) > variety(0) + 0.1
