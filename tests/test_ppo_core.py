import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from preftune.compute.optimizer import MasterAdam
from preftune.errors import PreftuneError
from preftune.ppo.advantages import Transitions, gae, subtract_siblings
from preftune.ppo.kl import KLController, penalised_rewards
from preftune.ppo.losses import policy_loss, value_loss
from preftune.ppo.masked import rescale, whiten
from preftune.ppo.preference import choice_accuracy, choice_loss
from preftune.ppo.update import Experience, Prediction, UpdateSettings, update

NAN = math.nan


def test_gae_by_hand():
    mask = tensor([[True, True, False]])
    advantages, returns = gae(tensor([[1, 2, NAN]]), tensor([[0.5, 1, NAN]]), mask, gamma=0.9, lam=0.5)
    assert_close(advantages, tensor([[1.4 + 0.45 * 1, 1, 0]]))
    assert_close(returns, tensor([[2.35, 2, 0]]))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1, max_size=9), st.floats(0, 1))
def test_gae_at_lambda_1_gives_the_discounted_return_whatever_the_values(steps, gamma):
    rewards, values = tensor(steps, dtype=torch.float32).T
    returns = gae(rewards, values, torch.ones(len(steps), dtype=torch.bool), gamma=gamma, lam=1).returns
    expected = [sum(gamma**k * r for k, (r, _) in enumerate(steps[t:])) for t in range(len(steps))]
    assert returns.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("is_true_end", "target"), [(False, 10), (True, 1)])
def test_a_time_limit_is_bootstrapped_and_the_next_episode_stays_out(is_true_end, target):
    ends = Transitions(tensor([10.0, 7]), tensor([is_true_end, False]), tensor([not is_true_end, False]))
    real = tensor([True, True])
    estimates = gae(tensor([1.0, 99]), tensor([3.0, 4]), real, gamma=0.9, lam=0.95, transitions=ends)
    assert estimates.returns[0] == pytest.approx(target)


def test_each_step_pays_its_log_ratio_and_the_last_real_one_gets_the_score():
    mask = tensor([[True, True, True, False]])
    rewards = penalised_rewards(tensor([5.0]), tensor([[1, -2, 3, NAN]]), mask, 0.1)
    assert_close(rewards, tensor([[-0.1, 0.2, 4.7, 0]]))


def test_clipped_losses_by_hand():
    ratios, advantages = tensor([1.5, 0.5, 1.5, 0.5]), tensor([1.0, 1, -1, -1])
    assert_close(policy_loss(ratios, advantages, 0.2), tensor([-1.2, -0.5, 1.5, 0.8]))
    assert_close(value_loss(tensor([1.0, -1]), torch.zeros(2), torch.ones(2), 0.2), tensor([0.32, 2]))


def test_whitening_ignores_padding_and_survives_a_constant():
    mask = tensor([True, True, False])
    assert_close(whiten(tensor([1, 5, NAN]), mask), tensor([-1.0, 1, 0]))
    assert_close(rescale(tensor([1, 5, NAN]), mask), tensor([0.5, 2.5, 0]))
    assert_close(whiten(tensor([3.0, 3, 0]), mask), torch.zeros(3))


def test_a_sibling_baseline_leaves_the_episode_itself_out():
    advantages = tensor([[[1.0, 7], [2, NAN], [6, NAN]]])
    assert_close(
        subtract_siblings(advantages, advantages.isfinite()), tensor([[[-3, 7], [-1.5, 0], [4.5, 0]]])
    )


def test_rescaled_rewards_hide_no_length_penalty():
    mask = torch.arange(6) < tensor([1, 6, 2, 5])[:, None]
    rewards = penalised_rewards(tensor([2.0, 2, -1, -1]), torch.zeros(4, 6), mask, 0.1)
    short_good, long_good, short_bad, long_bad = rescale(rewards, mask).sum(1).tolist()
    assert (long_good, short_bad, long_bad) == pytest.approx((short_good, -short_good / 2, -short_good / 2))


def test_beta_follows_the_papers_rule_or_stays_fixed():
    paper, fixed = KLController(0.15, target=6, is_fast=False), KLController(0.15)
    expected = [0.15, 0.15 * 0.98, 0.15 * 0.98 * 1.02, 0.15 * 0.98 * 1.02 * 0.99]
    for kl, beta in zip((0, 60, 5.4, 6), expected, strict=True):
        assert paper.observe(kl) == pytest.approx(beta)
        assert (paper.retreat, paper.pace, fixed.observe(kl)) == (0, 1, 0.15)


def test_the_fast_controller_by_hand():
    fast = KLController(0.15, target=10)
    assert fast.observe(0) == pytest.approx(0.15 * 0.98 * math.exp(-2.1))
    assert (fast.retreat, fast.pace) == (0, 1)
    assert fast.observe(44) == pytest.approx(0.15 * 0.98 * 1.02 * math.exp(2.1))
    assert (fast.retreat, fast.pace) == pytest.approx((0.5, 0.5))  # half the distance is a quarter of the KL
    assert fast.observe(9) == pytest.approx(0.15 * 0.98 * 1.02 * 0.99 * math.exp(-0.3))
    assert (fast.retreat, fast.pace) == pytest.approx((0, 0.625))


def test_a_constant_reward_model_scores_chance():
    scores, first = torch.zeros(10, 4), torch.zeros(10, dtype=torch.long)
    assert choice_accuracy(scores, first) == 0.25
    assert choice_loss(scores, first) == pytest.approx(math.log(4))


def test_two_candidates_give_the_logistic_loss():
    loss = choice_loss(tensor([[0.3, 1.0, -math.inf, -math.inf]]), tensor([0]))
    assert loss == pytest.approx(math.log(1 + math.exp(0.7)))


def updated(junk=0.0, microbatch_rows=None):
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(4) < tensor([1, 4, 2, 3, 4])[:, None]
    inputs, *fields = torch.randn(5, 5, 4, generator=generator) * 0.2
    weight = torch.ones(2, requires_grad=True)

    def predict(rows):
        return Prediction(*((inputs[rows] * w).where(mask[rows], junk) for w in weight))

    experience = Experience(*(field.where(mask, junk) for field in fields), mask)
    plan = UpdateSettings(epochs=3, minibatches=2, microbatch_rows=microbatch_rows)
    stats = update(predict, experience, MasterAdam([weight], lr=0.1), plan, generator)
    return weight.detach(), stats


@pytest.mark.parametrize("change", [{"junk": NAN}, {"junk": 1e9}, {"microbatch_rows": 1}])
def test_padding_and_microbatches_change_no_weight_or_metric(change):
    assert (updated()[0] != 1).all()
    assert_close(updated(**change), updated(), rtol=1e-5, atol=1e-6)


def test_steps_too_small_for_bf16_add_up_in_the_master():
    weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    optimizer = MasterAdam([weight], lr=1e-4)
    for _ in range(100):
        weight.sum().backward()
        optimizer.step()
    assert weight.item() == pytest.approx(0.99, abs=0.002)


def test_gradients_are_clipped_and_a_non_finite_one_changes_nothing():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = MasterAdam([weight], lr=0.1, max_grad_norm=1)
    weight.grad = tensor([30.0, 40])
    assert optimizer.step() == 50
    assert_close(optimizer.state_dict()["means"][0], tensor([0.06, 0.08]))
    before, weight.grad = weight.detach().clone(), tensor([NAN, 0])
    with pytest.raises(PreftuneError, match="not finite"):
        optimizer.step()
    assert weight.equal(before)
