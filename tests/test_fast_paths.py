"""Each fast path against its plain one, in value and gradient."""

import pytest
import torch
from conftest import save_tiny_model
from test_reward_model import picks_of, untrained
from test_tuner import finish, make_tuner
from torch.testing import assert_close

from preftune.compute import optimizer
from preftune.compute.device import choose_placement
from preftune.compute.seeding import seeded
from preftune.config import Reward
from preftune.errors import PreftuneError
from preftune.lm import cpu_kernels
from preftune.lm.model import LanguageModel
from preftune.lm.packing import Group
from preftune.reward.training import train_on
from preftune.run.recipes import build_config
from preftune.tuning import warm_start

needs_bf16 = pytest.mark.skipif(
    not cpu_kernels.applies_to(torch.ones(1).bfloat16()), reason="this CPU has no bf16 matrix products"
)


class Spy(torch.optim.SGD):
    def __init__(self, weights, seen):
        super().__init__([weight for weight in weights if weight.requires_grad])
        self.seen = seen

    def step(self, closure=None):
        self.seen.append(torch.cat([weight.grad.flatten() for weight in self.param_groups[0]["params"]]))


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
def test_the_warm_start_steps_as_trls_own_loss_does(tmp_path, monkeypatch, precision, error):
    examples = [(" the" * n + " door", " opened" * (1 + n % 3)) for n in range(8)]
    models = {
        p: save_tiny_model(tmp_path / str(p), resid_pdrop=p, embd_pdrop=p, attn_pdrop=p) for p in (0.0, 0.5)
    }

    def loss_and_gradient(dropout, **settings):
        seen = []
        monkeypatch.setattr(
            warm_start.ReplyTrainer,
            "create_optimizer",
            lambda self, *_: setattr(self, "optimizer", Spy(self.model.parameters(), seen)) or self.optimizer,
        )
        config = build_config({"model": models[dropout], "device": "cpu", "warm_start.epochs": 1} | settings)
        return warm_start.fine_tune(config, examples), *seen

    loss, gradient = loss_and_gradient(0.5, precision=precision, **{"memory.microbatch_tokens": 40})
    monkeypatch.delattr(warm_start.ReplyTrainer, "compute_loss")
    plain_loss, plain_gradient = loss_and_gradient(0.0, precision="fp32")
    assert loss == pytest.approx(plain_loss, rel=error / 10)
    assert (gradient - plain_gradient).norm() < error * plain_gradient.norm()


@needs_bf16
@torch.no_grad()
def test_packed_layers_give_the_same_states_and_follow_training(any_tiny):
    trunk = LanguageModel.load(any_tiny, choose_placement("cpu", "bf16"), 1, trainable=True).trunk
    ids = torch.arange(1, 21)[None]
    for _ in range(2):
        plain = trunk(ids).last_hidden_state.float()
        with cpu_kernels.packed_layers(trunk):
            assert (trunk(ids).last_hidden_state - plain).norm() < 0.01 * plain.norm()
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
