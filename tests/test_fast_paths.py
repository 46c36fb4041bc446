"""Each fast path against its plain one, in value and gradient."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_reward_model import picks_of, untrained
from test_tuner import finish, make_tuner
from tiny_models import save_tiny_model
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from preftune.compute import optimizer
from preftune.compute.device import choose_placement, placement
from preftune.compute.seeding import seeded
from preftune.config import Reward
from preftune.errors import PreftuneError
from preftune.labels.store import Example
from preftune.lm import cpu_kernels, narrow, packing
from preftune.lm.adapters import add_adapter
from preftune.lm.loading import load_model
from preftune.lm.model import LanguageModel
from preftune.lm.packing import Group
from preftune.reward.training import train_on
from preftune.run.recipes import build_config
from preftune.tuning import warm_start

needs_bf16 = pytest.mark.skipif(
    not cpu_kernels.applies_to(torch.ones(1).bfloat16()), reason="this CPU has no bf16 matrix products"
)


def logprobs_and_gradient(model, groups):
    logprobs = model.logprobs(groups).logprobs
    (logprobs * torch.randn(logprobs.shape, generator=seeded(0))).sum().backward()
    return logprobs, {name: model.trunk.get_parameter(name).grad for name in model.exact_weights}


@pytest.mark.parametrize("replies", [1, 3])
def test_the_blockwise_attention_backward_is_exact(any_tiny, replies):
    plain, fast = (
        LanguageModel.load(any_tiny, choose_placement("cpu", "fp32"), 1, trainable=True) for _ in "ab"
    )
    fast.trunk.config._attn_implementation = cpu_kernels.ATTENTION
    groups = [Group([*range(1, size)], [[*range(5 + n, 40)] for n in range(replies)]) for size in (9, 170)]
    assert_close(*(logprobs_and_gradient(model, groups) for model in (fast, plain)), atol=2e-4, rtol=1e-3)


@needs_bf16
def test_the_bf16_path_is_within_rounding_of_fp32(any_tiny):
    groups, results = [Group([*range(1, 120)], [[*range(n, n + 20)] for n in (5, 50, 90)])], []
    for precision in ("fp32", "bf16"):
        model = LanguageModel.load(any_tiny, choose_placement("cpu", precision), 1, trainable=True)
        logprobs, gradients = logprobs_and_gradient(model, groups)
        results.append((logprobs, torch.cat([gradient.float().flatten() for gradient in gradients.values()])))
    (exact, exact_gradient), (rounded, rounded_gradient) = results
    assert_close(rounded, exact, atol=0.03, rtol=0)
    assert (rounded_gradient - exact_gradient).norm() < 0.03 * exact_gradient.norm()


@pytest.mark.parametrize(
    ("precision", "error"), [("fp32", 1e-3), pytest.param("bf16", 0.05, marks=needs_bf16)]
)
def test_the_warm_start_steps_as_the_models_own_loss_does(tiny, monkeypatch, precision, error):
    examples, seen = [Example(" the" * n + " door", " opened" * (1 + n % 3)) for n in range(8)], []
    monkeypatch.setattr(optimizer.MasterAdam, "step", lambda self: seen.extend(self._take_gradients()))
    settings = {"model": tiny, "device": "cpu", "precision": precision, "memory.microbatch_tokens": 40}
    weights, loss = warm_start.fine_tune(build_config(settings | {"warm_start.epochs": 1}), examples)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny).eval(), AutoTokenizer.from_pretrained(tiny)
    prompts, replies = (tokenizer(list(texts))["input_ids"] for texts in zip(*examples, strict=True))
    ids = pad_sequence([torch.tensor([*p, *r, 0]) for p, r in zip(prompts, replies, strict=True)], True, -100)
    labels = ids.where(torch.arange(ids.shape[1]) >= torch.tensor([[len(p)] for p in prompts]), -100)
    (plain_loss := model(ids.clamp(min=0), labels=labels).loss).backward()
    plain = torch.cat([model.base_model.get_parameter(name).grad.flatten() for name in weights])
    assert loss == pytest.approx(plain_loss.item(), rel=error / 10)
    assert (torch.cat([gradient.flatten() for gradient in seen]) - plain).norm() < error * plain.norm()


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.integers(0, 40),
    st.lists(
        st.tuples(st.integers(1, 9), st.lists(st.integers(1, 9), min_size=1, max_size=3)),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from([32, 1024]),
)
def test_prompts_behind_one_opening_have_the_states_that_they_have_alone(tiny_chat, opening, shapes, width):
    trunk = LanguageModel.load(tiny_chat, choose_placement("cpu", "fp32"), 1).trunk
    groups = [
        Group(
            [*range(opening), *range(50 + n, 50 + n + size)], [[*range(99 + k, 99 + 2 * k)] for k in replies]
        )
        for n, (size, replies) in enumerate(shapes)
    ]
    with patch.object(packing, "ROW_TOKENS", width):
        ours, plain = (packing.reply_states(trunk, groups, share=share) for share in (True, False))
    real = pad(plain.mask, (1, 0), value=True)
    assert_close(ours.states[real], plain.states[real], atol=1e-5, rtol=0)
    assert ours.tokens[ours.mask].equal(plain.tokens[plain.mask])


@pytest.mark.parametrize("packed", [0, 1 << 30])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_base_that_stays_in_16_bits_gives_the_fp32_values_and_gradients(
    tmp_path, monkeypatch, dtype, packed
):
    monkeypatch.setattr(narrow, "MAX_PACKED_BYTES", packed)
    name = save_tiny_model(tmp_path, "gpt_neox")
    AutoModelForCausalLM.from_pretrained(name).to(dtype).save_pretrained(name)
    monkeypatch.setattr(narrow, "CPU_ROWS", 24)
    config, groups = (
        build_config({"model": name, "precision": "fp32", "lora.rank": 2}),
        [Group([1, 2], [[3, 4]])],
    )
    ours, plain = LanguageModel.of(config, trainable=True), LanguageModel.load(name, placement(config), 0.7)
    add_adapter(model := load_model(AutoModelForCausalLM, name, plain.trunk.device), config.lora, config.seed)
    plain.trunk, plain.exact_weights = model.base_model, ours.exact_weights
    for name, weight in ours.exact_weights.items():
        plain.trunk.get_parameter(name).data.copy_(weight.normal_(generator=seeded(name)))
    assert {weight.dtype for weight in ours.trunk.parameters()} == {dtype, torch.float32}
    assert_close(*(logprobs_and_gradient(each, groups) for each in (ours, plain)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("precision", "room", "error"),
    [("fp32", 0, 1e-5), ("fp32", 1 << 30, 1e-5), pytest.param("bf16", 1 << 30, 0.01, marks=needs_bf16)],
)
@torch.no_grad()
def test_packed_layers_give_the_same_states_and_follow_training(
    any_tiny, monkeypatch, precision, room, error
):
    monkeypatch.setattr(cpu_kernels, "LEAST_PACKED_ELEMENTS", 0)
    monkeypatch.setattr(cpu_kernels, "MAX_PACKED_BYTES", room)
    trunk = LanguageModel.load(any_tiny, choose_placement("cpu", precision), 1, trainable=True).trunk
    ids = torch.arange(1, 21)[None]
    for _ in range(2):
        plain = trunk(ids).last_hidden_state.float()
        with cpu_kernels.packed_layers(trunk):
            assert (trunk(ids).last_hidden_state - plain).norm() < error * plain.norm()
        for weight in trunk.parameters():
            weight.mul_(-1.5 if weight.requires_grad else 1)


@pytest.mark.parametrize("tensor_by_tensor", [True, False])
def test_master_adam_equals_pytorchs(monkeypatch, tensor_by_tensor):
    monkeypatch.setattr(optimizer, "CACHED_ELEMENTS", 0 if tensor_by_tensor else 1000)
    ours = [torch.ones(size, dtype=torch.bfloat16, requires_grad=True) for size in (5, 3)]
    theirs = [weight.detach().float().requires_grad_() for weight in ours]
    # Adam all but ignores a gradient's scale, unless epsilon is large. Sums and clipping show only then.
    fast, plain = (
        optimizer.MasterAdam(ours, lr=0.01, eps=0.1, max_grad_norm=3),
        torch.optim.Adam(theirs, 0.01),
    )
    norms = []
    for step in range(5):
        for microbatch in range(1 + step % 2):
            slopes = torch.randn(8, generator=seeded(step, microbatch)).bfloat16()
            fast.backward(torch.cat(ours) @ slopes)
            (torch.cat(theirs) @ slopes.float()).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(theirs, 3)))
        assert fast.step() == pytest.approx(norms[-1], rel=0.01)
        plain.param_groups[0]["eps"] = (
            0.1 / (1 - 0.999 ** (step + 1)) ** 0.5
        )  # TensorFlow's, in PyTorch's terms
        plain.step()
        plain.zero_grad()
    assert min(norms) < 3 < max(norms)
    assert_close(
        [1 - weight for weight in fast.masters], [1 - w.detach() for w in theirs], rtol=0.005, atol=5e-5
    )
    assert_close(ours, [weight.bfloat16() for weight in fast.masters], rtol=0, atol=0)


@pytest.mark.parametrize("critic", ["shared", "separate"])
@pytest.mark.parametrize("change", [{"microbatch_tokens": 1}, {"gradient_checkpointing": True}, {}])
def test_saving_memory_or_a_pass_leaves_ppo_as_it_is(tiny, critic, change):
    plain = make_tuner(tiny, critic=critic, epochs=2, adam_eps=1e-5)
    plain._predict_again = lambda groups, rows: plain._predict([groups[row] for row in rows])
    other = make_tuner(tiny, critic=critic, epochs=2, adam_eps=1e-5, **change)
    assert_close(finish(other).optimizer.masters, finish(plain).optimizer.masters, atol=2e-5, rtol=0)
    if critic == "separate":
        start = other.reference.trunk.h[0].mlp.c_fc.weight
        moves = [model.trunk.h[0].mlp.c_fc.weight - start for model in (other.policy, other.critic)]
        assert min(move.norm() for move in [*moves, moves[0] - moves[1]]) > 0.01


def test_microbatches_leave_reward_training_as_it_is(tiny):
    models = [untrained(tiny, kind="full") for _ in "ab"]
    models[1].batch_tokens = 1
    for model in models:
        train_on(model, picks_of(20), Reward(lr=1e-3), seeded(0), lambda share: None)
    assert_close(*(model.trunk.state_dict() for model in models), atol=2e-5, rtol=0)


def test_out_of_memory_names_the_setting_to_lower(tiny):
    tuner = make_tuner(tiny)
    tuner.value_head.forward = lambda states: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(PreftuneError, match=r"lower memory\.microbatch_tokens"):
        tuner.iterate()
    tuner.policy.head.draw = lambda *inputs: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(PreftuneError, match=r"lower sampling\.batch"):
        tuner.iterate()
