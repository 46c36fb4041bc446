"""What a run makes, in current TRL's trainers."""

import math

import pytest
import trl
from datasets import load_dataset
from transformers import AutoTokenizer

from preftune import Bench
from preftune.reward.model import RewardModel

SMALL = {"max_steps": 6, "logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none"}
SMALL |= {"save_strategy": "no", "learning_rate": 3e-3, "activation_checkpointing": False}


@pytest.fixture(params=["tiny", "tiny_chat"])
def run(request, make_run, preftune):
    run = make_run(model=request.getfixturevalue(request.param), labels__total=8, precision="auto")
    for stage in ("label", "reward"):
        assert preftune(stage, run.folder)[0] == 0
    return run


@pytest.fixture
def pairs(run, preftune, tmp_path):
    preftune("export", run.folder, tmp_path / "pairs.jsonl", "--pairs")
    return load_dataset("json", data_files=str(tmp_path / "pairs.jsonl"), split="train", cache_dir=tmp_path)


def trained(method, run, data, settings, **parts):
    tokenizer = AutoTokenizer.from_pretrained(run.config.model, pad_token="<end>")
    arguments = getattr(trl, f"{method}Config")(run.folder.parent / "trl", **SMALL, **settings)
    trainer = getattr(trl, f"{method}Trainer")(
        run.config.model, args=arguments, train_dataset=data, processing_class=tokenizer, **parts
    )
    trainer.train()
    return trainer.state.log_history[:-1]


@pytest.mark.parametrize("method", ["DPO", "Reward"])
def test_exported_pairs_train(run, pairs, method):
    assert len(pairs) == 24
    assert trl.is_conversational(pairs[0]) == run.prompts.chat
    history = trained(method, run, pairs, {"per_device_train_batch_size": 24})
    assert history[-1]["loss"] < 0.9 * min(history[0]["loss"], math.log(2))


def test_the_reward_model_is_a_grpo_reward_function(run, pairs):
    reward, row = RewardModel.load(run.folder / "reward"), pairs[0]
    prompt, reply = (
        cell if isinstance(cell, str) else cell[0]["content"] for cell in (row["prompt"], row["chosen"])
    )
    assert reward([row["prompt"]], [row["chosen"]]) == Bench(run).scores([prompt], [[reply]])[0]
    settings = {"num_generations": 4, "max_completion_length": 6}
    history = trained("GRPO", run, pairs.select_columns("prompt"), settings, reward_funcs=reward)
    assert all(step["reward_std"] > 0 and step["grad_norm"] > 0 for step in history)
