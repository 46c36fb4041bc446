import gc
import io
import math

import pytest
import torch
from torch.testing import assert_close

from preftune.compute.device import choose_placement
from preftune.compute.seeding import seeded
from preftune.config import Memory, Sampling
from preftune.errors import PreftuneError
from preftune.lm.divergence import mean_kl
from preftune.lm.model import LanguageModel
from preftune.lm.sampling import Reply, Sampler
from preftune.lm.token_head import TokenHead
from preftune.report.text_stats import text_stats
from preftune.reward.normalising import normalise, reference_samples
from preftune.run.recipes import build_config
from preftune.tuning.tuner import Tuner

PROMPTS = ["A", " the" * 5, " the" * 17]


def count_e(prompts, replies):
    return [float(reply.count("e")) for reply in replies]


def make_tuner(name, reward=count_e, precision="fp32", **ppo):
    settings = {"lr": 3e-3, "batch": 16, "episodes": 64} | ppo
    memory = {f"memory.{key}": settings.pop(key) for key in Memory.model_fields if key in settings}
    config = build_config(
        {"sampling.max_tokens": 8, "sampling.batch": 8}
        | memory
        | {f"ppo.{key}": v for key, v in settings.items()}
    )
    policy = LanguageModel.load(name, choose_placement("cpu", precision), 0.7, trainable=True)
    samples = reference_samples(Sampler(policy, config.sampling), PROMPTS, 32, 0)
    return Tuner(policy, normalise(reward, samples), PROMPTS, config)


def finish(tuner):
    while not tuner.is_finished:
        tuner.iterate()
    return tuner


def test_at_learning_rate_0_every_ratio_is_1_and_the_kl_is_0(any_tiny):
    metrics = make_tuner(any_tiny, lr=0, epochs=2, minibatches=2, microbatch_tokens=60, clip=1e-4).iterate()
    assert abs(metrics["kl"]) < 1e-4
    assert metrics["clip_fraction"] == 0


def test_in_bf16_the_first_minibatch_clips_nothing(tiny):
    tuner = make_tuner(tiny, precision="bf16", lr=0, minibatches=2)
    metrics = tuner.iterate()
    assert tuner.policy.trunk.dtype == torch.bfloat16
    assert (metrics["clip_fraction"], metrics["kl"]) == (0, 0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_reward_rises(tiny, precision):
    history = finish(make_tuner(tiny, precision=precision, batch=32, episodes=1920, beta=0.02)).history
    rewards = torch.tensor([metrics["reward"] for metrics in history])
    assert rewards[-5:].mean() > rewards[:3].mean() + 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resumed_equals_uninterrupted(tiny, precision):
    whole, first, second = (make_tuner(tiny, precision=precision) for _ in range(3))
    first.iterate()
    first.iterate()
    torch.save(first.state_dict(), saved := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert finish(second).history == finish(whole).history
    assert second.kl == whole.kl
    assert_close(second.optimizer.state_dict(), whole.optimizer.state_dict(), rtol=0, atol=0)
    original = make_tuner(tiny, precision=precision).policy.trunk.state_dict()
    assert_close(second.reference.trunk.state_dict(), original, rtol=0, atol=0)


def test_a_scaled_and_shifted_reward_gives_the_same_first_update(tiny):
    tuners = [make_tuner(tiny), make_tuner(tiny, lambda *texts: [100 * r + 50 for r in count_e(*texts)])]
    for tuner in tuners:
        tuner.iterate()
    assert_close(*(tuner.optimizer.masters for tuner in tuners))


@pytest.mark.parametrize("case", ["one row", "constant reward", "empty replies"])
def test_degenerate_batches_leave_the_weights_finite(tiny, case):
    if case == "one row":
        tuner = make_tuner(tiny, batch=1, samples_per_prompt=1, minibatches=4, episodes=3)
    else:
        tuner = make_tuner(tiny, lambda prompts, replies: [1.0] * len(replies), whiten_rewards=True)
    if case == "empty replies":
        tuner.policy.head.draw = lambda states, *_: torch.zeros(len(states), dtype=torch.long)
    assert all(weight.isfinite().all() for weight in finish(tuner).optimizer.masters)
    assert all(math.isfinite(value) for metrics in tuner.history for value in metrics.values())


def test_a_non_finite_reward_names_the_sample_and_changes_no_weight(tiny):
    tuner = make_tuner(tiny)
    tuner.reward = lambda prompts, replies: [math.inf if p == "A" else 0 for p in prompts]
    with pytest.raises(PreftuneError, match=r"inf for the reply .* to 'A'"):
        tuner.iterate()
    assert_close(tuner.policy.trunk.state_dict(), tuner.reference.trunk.state_dict(), rtol=0, atol=0)


def test_a_prompt_gets_the_same_values_alone_and_beside_a_long_one(tiny):
    tuner = finish(make_tuner(tiny))
    rollout = tuner.roll_out(seeded(0))
    alone, together = (tuner.assess(rollout, rows)[0] for rows in (1, 4))
    assert alone.values.abs().max() > 0.01
    assert_close(alone.logprobs, together.logprobs)
    assert_close(alone.values[alone.mask], together.values[alone.mask])


def test_memory_follows_the_microbatch_and_does_not_grow(tiny):
    def peak_saved_for_backward(batch):
        tuner, sizes = make_tuner(tiny, batch=batch, microbatch_tokens=100), [0]
        tuner.prompts, backward = PROMPTS[2:], tuner.optimizer.backward
        tuner.optimizer.backward = lambda loss: (backward(loss), sizes.append(0))

        def note(saved):
            sizes[-1] += saved.nbytes
            return saved

        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            tuner.iterate()
        return max(sizes)

    def live_bytes():
        gc.collect()
        return sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor)

    assert peak_saved_for_backward(128) < 1.1 * peak_saved_for_backward(16)
    tuner = make_tuner(tiny, batch=4, episodes=200, lr=1e-5)
    tuner.iterate()
    before = live_bytes()
    assert len(finish(tuner).history) == 50
    assert live_bytes() <= before


def test_a_collapsing_run_stops_and_keeps_an_earlier_model(tiny):
    tuner = make_tuner(tiny, episodes=3200, batch=32)
    tuner.iterate()
    replies = tuner.roll_out(seeded(0)).texts
    tuner.guard.reference_replies = [[reply] for reply in replies]
    tuner.guard.check(replies, None)
    healthy = {name: weight.clone() for name, weight in tuner.trunk_weights().items()}
    tuner.iterate()
    tuner.policy.head.draw = lambda states, *_: torch.zeros(len(states), dtype=torch.long)
    assert len(finish(tuner).history) == 5
    tuner.end_round()
    assert_close(tuner.trunk_weights(), healthy)
    assert "shrank" in tuner.guard.problems[0]
    assert tuner.guard.episodes == 32


def test_a_kl_that_runs_away_stops_the_run(tiny):
    tuner = finish(make_tuner(tiny, lr=0.05, episodes=3200, adaptive_beta=False, beta=0, kl_limit=1))
    tuner.end_round()
    assert len(tuner.history) == 4
    assert "KL ran away" in tuner.guard.problems[0]
    assert_close(tuner.policy.trunk.state_dict(), tuner.reference.trunk.state_dict())


def test_text_statistics_by_hand():
    assert text_stats(["a b A b", "c d"]) == (3, 1 / 7, 3 / 4, 0.5)


@pytest.mark.parametrize("lr", [0.02, 0.05])
def test_a_short_run_holds_its_kl_target_even_with_too_high_a_learning_rate(tiny, lr):
    history = finish(make_tuner(tiny, lr=lr, batch=32, episodes=384, kl_target=1.0)).history
    assert 0.6 < sum(metrics["kl"] for metrics in history[-4:]) / 4 < 1.5


def test_a_run_of_blank_lines_pays_the_repetition_penalty(tiny):
    tuner = make_tuner(tiny, lambda prompts, replies: [0.0] * len(replies), repetition_penalty=2)
    (newline,) = tuner.policy.encode(["\n"])[0]
    tuner.policy.head.draw = lambda states, *_: torch.full((len(states),), newline)
    assert_close(tuner.roll_out(seeded(0)).scores, torch.full((4, 4), -2 * (6 + 5 + 4) / (7 + 6 + 5)))


def test_a_reply_with_no_place_to_cut_gets_the_incomplete_score_and_is_never_scored(tiny):
    tuner = make_tuner(tiny, incomplete_score=-2.5, repetition_penalty=0)
    tuner.sampler.settings = Sampling(cut_at=".")
    tuner.reward = lambda prompts, replies: [float(len(reply)) for reply in replies]
    replies = [
        [Reply([1], "abc", True), Reply([2], "abcde", False, False)],
        [Reply([3], "x", False, False), Reply([4], "ab", True)],
    ]
    assert tuner._score(["p", "q"], replies).tolist() == [[3, -2.5], [-2.5, 2]]


def test_the_papers_controller_starts_at_its_beta(tiny):
    history = finish(make_tuner(tiny, kl_control="paper", lr=0)).history
    assert [metrics["beta"] for metrics in history] == pytest.approx([0.15 * 0.98**n for n in range(4)])


def test_the_kl_estimate_by_hand(tiny):
    """Two tokens, which ρ draws evenly and π at 3 to 1, in replies of 8."""
    samplers = [
        Sampler.load(build_config({"model": tiny, "precision": "fp32", "sampling.max_tokens": 8}))
        for _ in "πρ"
    ]
    for sampler, odds in zip(samplers, (3, 1), strict=True):
        bias = torch.full((400,), -1e4).index_copy(0, torch.tensor([5, 6]), torch.tensor([math.log(odds), 0]))
        sampler.model.head = TokenHead(torch.zeros(400, 32), bias, 1, torch.float32)
    replies = [[Reply([5, 5, 6], "", True), Reply([6], "", True)]]
    assert mean_kl(*samplers, ["A"], replies) == pytest.approx((2 * math.log(1.5) + 2 * math.log(0.5)) / 2)
    drawn = samplers[0].draw(["A"] * 100, 8, seeded(0))
    exact = 8 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert mean_kl(*samplers, ["A"] * 100, drawn) == pytest.approx(exact, abs=0.15)  # 3 standard errors
