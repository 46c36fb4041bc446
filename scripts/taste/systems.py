"""The tuned model and its baselines. All have the same model, rubric, answers and serving temperature."""

import copy
import random
from pathlib import Path

import torch
from datasets import Dataset
from sheets import Written
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast
from trl import DPOConfig, DPOTrainer

from preftune import Run
from preftune.compute.device import placement
from preftune.compute.seeding import seeded
from preftune.data.conversations import as_messages, pack
from preftune.lm.adapters import load_adapter
from preftune.lm.base import Source
from preftune.lm.loading import load_model, load_tokenizer
from preftune.lm.packing import Group, reply_states, shared_opening
from preftune.lm.sampling import Sampler
from preftune.run.plan import Plan
from preftune.runner import models

SYSTEMS = ("untuned", "examples", "sft", "dpo", "ours")
EXAMPLES_IN_PROMPT = 6


def replies(run: Run, system: str, dpo_adapter: Path, temperature: float) -> dict[str, Written]:
    """To each held-out prompt. `untuned` has the rubric as its system prompt."""
    config, prompts = run.config, run.prompts.held_out
    source = {
        "untuned": models.untuned,
        "examples": models.untuned,
        "sft": models.reference,
        "dpo": lambda run: Source(config.model, dpo_adapter),
        "ours": models.tuned,
    }[system](run)
    shown = _example_turns(run) if system == "examples" else []
    asked = [pack([*shown, *as_messages(prompt)]) for prompt in prompts]
    sampler = Sampler.load(config, source).at(temperature or config.serving_temperature)
    drawn = sampler.draw(asked, 1, seeded("taste", system))
    return {
        prompt: Written(reply.text, reply.complete) for prompt, (reply,) in zip(prompts, drawn, strict=True)
    }


def train_dpo(run: Run, folder: Path, lr: float, beta: float) -> None:
    """TRL's, for one epoch from the warm start's adapter. Each pick gives its winner and one loser."""
    config, chance, (device, dtype, _) = run.config, random.Random(0), placement(run.config)
    pairs = [
        {
            "prompt": as_messages(pick.prompt),
            "chosen": _turn(winner),
            "rejected": _turn(chance.choice(losers)),
        }
        for pick in Plan(run).picks
        if (losers := [text for text in pick.candidates if text != (winner := pick.candidates[pick.best])])
    ]
    warm = models.reference(run).adapter
    assert warm
    model = load_adapter(
        load_model(AutoModelForCausalLM, config.model, device, narrow=True), warm, trainable=True
    )
    run_opening_once(model.get_base_model().base_model)
    settings = DPOConfig(
        str(folder),
        num_train_epochs=1,
        learning_rate=lr,
        beta=beta,
        per_device_train_batch_size=config.warm_start.batch,
        activation_checkpointing=False,
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        logging_steps=5,
        save_strategy="no",
        report_to="none",
    )
    tokenizer = load_tokenizer(config.model, config.chat)
    DPOTrainer(
        model, args=settings, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    ).train()
    model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)


def run_opening_once(trunk: PreTrainedModel) -> None:
    """The system prompt is half of each row. Sharing it halves DPO's time, and changes no reply's states."""
    plain = copy.copy(trunk)

    def forward(input_ids: Tensor, attention_mask: Tensor, **unused: object) -> BaseModelOutputWithPast:
        rows = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        start = shared_opening(rows)
        states = reply_states(plain, [Group(row[:start], [row[start:]]) for row in rows], share=True).states
        return BaseModelOutputWithPast(pad(states, (0, 0, start - 1, 0)))

    trunk.forward = forward


def _example_turns(run: Run) -> list[dict[str, str]]:
    written = [pick for pick in Plan(run).picks if pick.written]
    chosen = random.Random(0).sample(written, EXAMPLES_IN_PROMPT)
    return [
        turn for pick in chosen for turn in (*as_messages(pick.prompt), *_turn(pick.candidates[pick.best]))
    ]


def _turn(reply: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": reply}]
