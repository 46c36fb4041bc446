"""Users' own models: chat templates, adapters, other architectures, and what is never loaded."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from test_tuner import count_e
from tiny_models import save_tiny_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from preftune import Bench, run_all
from preftune.compute.device import choose_placement
from preftune.compute.seeding import seeded
from preftune.config import Prompts, Sampling
from preftune.data.conversations import pack
from preftune.errors import PreftuneError
from preftune.lm.fitting import Fitter
from preftune.lm.model import LanguageModel
from preftune.lm.packing import Group
from preftune.lm.sampling import Sampler
from preftune.run.recipes import build_config
from preftune.tuning.tuner import Tuner

CPU = choose_placement("cpu", "fp32")
WIDE = {"intermediate_size": 64, "num_key_value_heads": 1, "pad_token_id": 0}
OTHERS = {
    "gemma2": WIDE | {"head_dim": 16, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "cohere": WIDE,
    "granite": WIDE | {"logits_scaling": 4.0},
    "qwen3": WIDE | {"head_dim": 16},
    "phi": WIDE,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 16},
    "bloom": {},
    "falcon": {},
}
IDS = torch.arange(1, 12)[None]


@pytest.mark.parametrize("architecture", OTHERS)
def test_another_architecture_has_its_own_log_probabilities_and_tunes(architecture, make_run, tmp_path):
    name = save_tiny_model(tmp_path / "model", architecture, **OTHERS[architecture])
    model = LanguageModel.load(name, CPU, 0.7)
    ours = model.logprobs([Group([1, 2, 3, 4], [[20, 21], [*range(5, 12)]])]).logprobs[1]
    logits = AutoModelForCausalLM.from_pretrained(name)(IDS).logits[0, 3:-1] / 0.7
    assert_close(ours, logits.log_softmax(-1).gather(1, IDS[0, 4:, None])[:, 0], atol=1e-4, rtol=0)
    run_all(run := make_run(model=name))
    first, second = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
    assert abs(first["kl"]) < 1e-4 < abs(second["kl"])


def test_a_chat_model_gets_one_template_everywhere_and_stops_at_the_end_of_its_turn(tiny_chat, make_run):
    run_all(run := make_run(model=tiny_chat))
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "policy")
    expected, end = tokenizer("user: Hi<turn>assistant:").input_ids, tokenizer.convert_tokens_to_ids("<turn>")
    sampler = Bench(run).policy
    assert sampler.model.encode(["Hi"]) == [expected]
    assert Bench(run).reward._encode(["Hi"], [" a"])[0].prompt == expected
    assert end in AutoModelForCausalLM.from_pretrained(run.folder / "policy").generation_config.eos_token_id
    script = iter([tokenizer("a").input_ids[0], end, 5])
    sampler.model.head.draw = lambda states, *_: torch.tensor([next(script)])
    ((reply,),) = Sampler(sampler.model, Sampling()).draw(["Hi"], 1, seeded(0))
    assert (reply.text, reply.tokens[1:]) == ("a", [end])


def test_a_long_conversation_loses_its_first_exchanges_and_keeps_its_system_message(tiny_chat):
    roles = ["system", "user", "assistant", "user"]
    turns = [
        {"role": role, "content": " the" * size} for role, size in zip(roles, (2, 90, 2, 3), strict=True)
    ]
    fitter = Fitter(AutoTokenizer.from_pretrained(tiny_chat), Prompts(max_tokens=60), 1000)
    assert fitter.fit([pack(turns)]) == ([pack([turns[0], turns[3]])], 1)


def test_lora_trains_only_its_adapter_and_the_reference_reads_the_same_weights_without_it(any_tiny):
    config = build_config({"model": any_tiny, "precision": "fp32", "lora.rank": 4, "lora.lr": 0.01})
    tuner, groups = (
        Tuner(LanguageModel.of(config, trainable=True), count_e, ["A"], config),
        [Group([1, 2], [[3, 4]])],
    )
    assert tuner.iterate()["kl"] == 0
    untuned = LanguageModel.load(any_tiny, choose_placement(precision="fp32"), 0.7).logprobs(groups).logprobs
    assert {*map(id, tuner.reference.trunk.parameters())} < {*map(id, tuner.policy.trunk.parameters())}
    assert all("lora_" in name for name in tuner.trunk_weights())
    assert_close(tuner.reference.logprobs(groups).logprobs, untuned)
    assert (tuner.policy.logprobs(groups).logprobs - untuned).abs().max() > 1e-3


def test_the_saved_adapter_equals_the_merged_policy(make_run, tiny):
    run_all(run := make_run(lora__rank=4, lora__lr=0.01))
    merged, base = (AutoModelForCausalLM.from_pretrained(name) for name in (run.folder / "policy", tiny))
    assert (merged(IDS).logits - base(IDS).logits).abs().max() > 0.01
    adapted = PeftModel.from_pretrained(base, run.folder / "adapter")
    assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rank", [0, 4])
def test_starting_from_a_non_zero_adapter_the_first_kl_is_0(make_run, tiny, tmp_path, rank):
    settings = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), settings).eval()
    adapted.save_pretrained(tmp_path / "start")
    run_all(run := make_run(model=str(tmp_path / "start"), lora__rank=rank, ppo__lr=0, lora__lr=0))
    assert abs(json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[0])["kl"]) < 1e-4
    policy = AutoModelForCausalLM.from_pretrained(run.folder / "policy")
    assert_close(policy(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


def test_pickles_and_remote_code_are_never_loaded(tmp_path):
    pickled, remote = (Path(save_tiny_model(tmp_path / name)) for name in ("pickled", "remote"))
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    (remote / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (remote / "config.json").write_text(json.dumps(own))
    for folder, cause in ((pickled, "safetensors"), (remote, "custom code")):
        with pytest.raises(PreftuneError, match=cause):
            LanguageModel.load(str(folder), CPU, 1)
    assert not (tmp_path / "ran").exists()
