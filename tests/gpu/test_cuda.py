"""On a real GPU. These import nothing that Python 3.12 cannot, and no fixture from the folder above."""

import warnings
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import ARCHITECTURES, save_tiny_model
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer

from preftune import Bench, Run, run_all
from preftune.compute.device import choose_placement
from preftune.compute.seeding import seeded
from preftune.config import Sampling
from preftune.lm.model import LanguageModel
from preftune.lm.sampling import Sampler
from preftune.run.recipes import build_config
from preftune.tuning.tuner import Tuner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
PROMPTS = ["A", "The old door", "When the rain had stopped, she went down to the harbour and waited"]
MODELS = {name: (name, {}) for name in ARCHITECTURES} | {
    "reads its positions": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}})
}


def count_e(prompt, reply):
    return reply.count("e")


def load(name, device, **options):
    return LanguageModel.load(name, choose_placement(device, "fp32"), 0.7, **options)


def make_run(folder, **settings):
    shape = {"intermediate_size": 64, "max_position_embeddings": 64, "pad_token_id": 0}
    encoder = save_tiny_model(folder / "encoder", "bert", 300, AutoModel, **shape)
    AutoTokenizer.from_pretrained(encoder, pad_token="<end>").save_pretrained(encoder)
    common = {"model": save_tiny_model(folder / "model"), "reward.encoder": encoder, "device": "cuda"}
    common |= {"labeler.function": count_e, "labels.total": 128, "eval.prompts": 64, "ppo.lr": 3e-3}
    return Run.create("smoke", folder / "run", common | settings)


@pytest.mark.parametrize("kind", MODELS)
def test_replayed_steps_draw_what_the_cpu_draws(tmp_path, kind):
    name, settings = save_tiny_model(tmp_path, MODELS[kind][0], **MODELS[kind][1]), Sampling(cut_at="x")
    gpu, cpu = (Sampler(load(name, device), settings) for device in ("cuda", "cpu"))
    for seed, count in enumerate([4, 1, 4]):
        assert gpu.draw(PROMPTS, count, seeded(seed)) == cpu.draw(PROMPTS, count, seeded(seed))
    assert gpu.model.is_replayable == {"mistral": None, "reads its positions": False}.get(kind, True)


def test_ppo_takes_the_steps_that_it_takes_on_the_cpu(tmp_path):
    name, config = save_tiny_model(tmp_path), build_config({"ppo.epochs": 2, "ppo.adam_eps": 1e-5})
    gpu, cpu = (
        Tuner(load(name, device, trainable=True), lambda *texts: [*map(count_e, *texts)], PROMPTS, config)
        for device in ("cuda", "cpu")
    )
    for _ in range(3):
        assert gpu.iterate() == pytest.approx(cpu.iterate(), rel=1e-2, abs=1e-3)
    assert_close(gpu.optimizer.masters, cpu.optimizer.masters, atol=2e-5, rtol=0, check_device=False)


def test_the_host_waits_once_in_eight_tokens_and_memory_stays_level(tmp_path):
    model, waits, reserved = replace(load(save_tiny_model(tmp_path), "cuda"), end_tokens=[]), [], []
    for tokens in (8, 8, *[72] * 6):
        sampler = Sampler(model, Sampling(max_tokens=tokens))
        with warnings.catch_warnings(record=True, action="always") as heard:
            torch.cuda.set_sync_debug_mode("warn")
            sampler.draw(PROMPTS, 4, seeded(0))
            torch.cuda.set_sync_debug_mode("default")
        waits.append(len(heard))
        reserved.append(torch.cuda.memory_reserved())
    assert waits[-1] - waits[1] == 8
    assert reserved[-1] == reserved[-3]


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "fp16", "reward.trunk_from": 64},
        {
            "precision": "fp32",
            "reward.kind": "full",
            "reward.lr": 3e-3,
            "reward.epochs": 3,
            "ppo.critic": "separate",
        },
        {"precision": "bf16", "lora.rank": 8, "lora.lr": 5e-3, "labels.rounds": 2, "reward.relevance": True},
    ],
    ids=str,
)
def test_a_whole_run_learns(tmp_path, settings):
    run = make_run(tmp_path, **settings, **{"ppo.episodes": 1920, "ppo.checkpoint_seconds": 1})
    assert run_all(run).win_rate_ci[0] > 0.55
    assert Bench(run).generate(["The door"], best_of=4)[0]


def test_a_checkpoint_that_was_written_during_training_resumes_to_the_same_model(tmp_path):
    calls = []

    def interrupted(tuner, iterate=Tuner.iterate):
        calls.append(tuner.iteration)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return iterate(tuner)

    settings = {"precision": "fp32", "ppo.episodes": 192, "ppo.checkpoint_seconds": 0, "ppo.adam_eps": 1e-5}
    whole, broken = (make_run(tmp_path / name, **settings) for name in ("whole", "broken"))
    run_all(whole)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tuner, "iterate", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run_all(broken)
        run_all(broken)
    assert calls == [0, 1, 2, 3, 3, 4, 5]
    weights = (load_file(run.folder / "policy" / "model.safetensors") for run in (whole, broken))
    assert_close(*weights, atol=1e-4, rtol=0)
