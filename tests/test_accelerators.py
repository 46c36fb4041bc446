"""What an accelerator needs of the code, checked without one. `gpu/` has the tests for a real one."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from test_sampling import GROUPS, PROMPTS, load
from test_tuner import make_tuner
from tiny_models import save_tiny_model
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from preftune.compute import device
from preftune.compute.optimizer import MasterAdam
from preftune.compute.replay import Waits
from preftune.compute.seeding import seeded
from preftune.config import Sampling
from preftune.errors import PreftuneError
from preftune.lm import decoding
from preftune.lm.loading import load_tokenizer, round_weights
from preftune.lm.sampling import Sampler
from preftune.lm.token_head import TokenHead
from preftune.tuning.checkpoints import saving


@pytest.fixture
def as_cuda(monkeypatch):
    """Call it, and the CPU decodes as CUDA does, with a plain call for each replay."""

    def begin():
        monkeypatch.setattr(decoding, "STEPS_A_LOOK", {})
        monkeypatch.setattr(decoding, "RECORDERS", {"cpu": lambda step: step})

    return begin


def test_steps_of_one_shape_draw_the_same_replies(any_tiny, as_cuda):
    sampler = Sampler(load(any_tiny), Sampling(cut_at="e"))
    plain = [sampler.draw(PROMPTS, count, seeded(0)) for count in (1, 4)]
    as_cuda()
    assert [sampler.draw(PROMPTS, count, seeded(0)) for count in (1, 4)] == plain
    assert sampler.model.is_replayable == (sampler.model.share_prompts or None)


def test_a_model_that_reads_its_own_tensors_is_not_recorded(tmp_path, as_cuda):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    sampler = Sampler(load(save_tiny_model(tmp_path, "llama", rope_parameters=rope)), Sampling())
    plain = sampler.draw(PROMPTS, 4, seeded(0))
    as_cuda()
    assert sampler.draw(PROMPTS, 4, seeded(0)) == plain
    assert sampler.model.is_replayable is False


def test_the_host_waits_once_in_eight_tokens(tiny, as_cuda):
    as_cuda()
    model, counts = replace(load(tiny), end_tokens=[]), []
    for tokens in (8, 72):
        sampler = Sampler(model, Sampling(max_tokens=tokens))
        with Waits() as waits:
            sampler.draw(PROMPTS, 4, seeded(0))
        counts.append(len(waits.names))
    assert counts[1] - counts[0] == 8


def test_a_training_pass_stays_on_the_device_and_reads_nothing_back(tiny):
    """Fake tensors refuse to mix devices, and have no values to read."""
    model = load(tiny, trainable=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.trunk.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape, device="meta")))
        model.head = TokenHead(torch.empty(400, 32, device="meta"), None, 0.7, torch.float32)
        model.logprobs(GROUPS).logprobs.sum().backward()
    assert {weight.grad.device.type for weight in model.trunk.parameters()} == {"meta"}


@pytest.mark.parametrize(("generation", "fast"), [(6, set()), (7, {"fp16"}), (9, {"bf16", "fp16"})])
def test_each_generation_of_gpu_gets_what_it_multiplies_natively(monkeypatch, generation, fast):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 5))
    assert device._fast_precisions(torch.device("cuda")) == fast


def test_fp16_keeps_small_gradients_and_skips_a_step_that_overflows():
    weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
    optimizer = MasterAdam([weight], lr=0.1, eps=0)

    def step(slope):
        optimizer.backward(weight.float().sum() * slope)
        return optimizer.step()

    assert step(1e-8) == pytest.approx(2**0.5 * 1e-8, rel=0.01)  # fp16's least number is 6e-8
    assert (step(100), step(100)) == (0, pytest.approx(2**0.5 * 100))
    assert optimizer.state_dict()["steps"] == 2
    with pytest.raises(PreftuneError, match="not finite"):
        for _ in range(5):
            step(torch.nan)


def test_ppo_in_fp16_moves_as_in_fp32(tiny):
    tuners = [make_tuner(tiny, precision=precision, adam_eps=1e-4) for precision in ("fp32", "fp16")]
    start = torch.cat([master.flatten() for master in tuners[0].optimizer.masters])
    rollout = tuners[0].roll_out(seeded(0))
    for tuner in tuners:
        tuner.roll_out = lambda generator: rollout
        tuner.iterate()
    exact, rounded = (torch.cat([m.flatten() for m in tuner.optimizer.masters]) - start for tuner in tuners)
    assert (rounded - exact).norm() < 0.02 * exact.norm()


def test_a_model_that_overflows_in_fp16_stays_in_fp32(tiny):
    trunk = load(tiny).trunk
    before = trunk.wte.weight.mul_(1e7).clone()
    round_weights(trunk, load_tokenizer(tiny), device.Placement(torch.device("cpu"), torch.float16))
    assert_close(trunk.wte.weight, before, atol=0, rtol=0)


def test_a_checkpoint_is_written_while_training_goes_on_and_its_error_is_not_lost():
    history, saved, has_gone_on = [1], [], threading.Event()
    policy = SimpleNamespace(trunk=SimpleNamespace(device=torch.device("cuda")))
    tuner = SimpleNamespace(policy=policy, state_dict=lambda: {"history": history})

    def save(state):
        assert has_gone_on.wait(10)
        if saved:
            raise OSError("the disk is full")
        saved.append(state)

    with pytest.raises(OSError, match="full"), saving(save) as checkpoint:
        checkpoint(tuner)
        history.append(2)
        has_gone_on.set()
        checkpoint(tuner)
    assert saved == [{"history": [1]}]
