"""The peers' side of each job. `ppo` needs TRL 1.12.0, and the rest the current TRL.

Each trains fp32 weights under bf16 autocast where that is fast, with fused Adam, without gradient
checkpointing, and with the embedding tables frozen as preftune's are.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from goal import Goal
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    TrainerCallback,
    TrainingArguments,
)
from work import DEVICE, TEMPERATURE, Clock, Job, serve

CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(TrainingArguments, name)
)


class AfterStep(TrainerCallback):
    def __init__(self, should_stop: Callable[[int], object]) -> None:
        self.should_stop = should_stop

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.should_stop(state.global_step):
            raise StopTraining  # PPOTrainer ignores `control`


class StopTraining(Exception):
    pass


def load(job: Job, scalar: bool = False, trained: bool = True) -> Any:
    """A model that is not trained needs no master weights."""
    dtype = torch.bfloat16 if job.bf16 and not trained else torch.float32
    auto, options = (
        (AutoModelForSequenceClassification, {"num_labels": 1}) if scalar else (AutoModelForCausalLM, {})
    )
    model = auto.from_pretrained(job.model, dtype=dtype, **options).to(DEVICE)
    for module in [*model.modules()]:
        if isinstance(module, nn.Embedding) or module is model.get_output_embeddings():
            module.requires_grad_(False)
    return model


def arguments(job: Job, **settings: Any) -> dict[str, Any]:
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if job.bf16 else "no"  # PPOTrainer reads only this
    return {
        "output_dir": tempfile.mkdtemp(dir="."),
        "per_device_train_batch_size": job.batch,
        "bf16": job.bf16,
        "use_cpu": DEVICE.type == "cpu",
        "optim": "adamw_torch_fused",
        CHECKPOINTING: False,
        "seed": job.seed,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **settings,
        **job.options,
    }


def train(trainer: Any, should_stop: Callable[[int], object]) -> None:
    trainer.add_callback(AfterStep(should_stop))
    with contextlib.suppress(StopTraining):
        trainer.train()


def ppo(job: Job) -> dict[str, Any]:
    """With LoRA, the policy without its adapter is the reference, and the critic has an adapter too."""
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    clock, episodes, tokenizer = Clock(job), job.batch * job.steps, job.tokenizer()
    data = Dataset.from_dict({"input_ids": tokenizer(job.prompts(episodes)).input_ids})
    fixed = {"response_length": job.reply_tokens, "temperature": TEMPERATURE, "num_sample_generations": 0}
    adapter = partial(LoraConfig, r=job.lora, lora_alpha=32, target_modules="all-linear")
    critic = load(job, scalar=True)
    if job.lora:
        inject_adapter_in_model(adapter(), critic.base_model)
    trainer = PPOTrainer(
        args=PPOConfig(**arguments(job, **fixed, total_episodes=episodes, learning_rate=1e-6)),
        processing_class=tokenizer,
        model=load(job),
        ref_model=None if job.lora else load(job, trained=False),
        reward_model=load(job, scalar=True, trained=False),
        value_model=critic,
        train_dataset=data,
        eval_dataset=data,
        peft_config=adapter(task_type="CAUSAL_LM") if job.lora else None,
    )
    train(trainer, clock.tick)
    return clock.result()


def sample(job: Job) -> dict[str, Any]:
    model, tokenizer, clock = load(job, trained=False), job.tokenizer(), Clock(job)
    prompts = job.prompts(job.batch)
    settings = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "eos_token_id": None}
    for _ in range(job.steps):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
        output = model.generate(**inputs, **settings, max_new_tokens=job.reply_tokens, num_return_sequences=4)
        clock.tick(tokenizer.batch_decode(output[:, -job.reply_tokens :]))
    return clock.result()


def pairs(picks: list[tuple[str, list[str], int]]) -> Dataset:
    rows = [
        {"prompt": prompt, "chosen": texts[best], "rejected": text}
        for prompt, texts, best in picks
        for text in texts
        if text != texts[best]
    ]
    return Dataset.from_list(rows)


def reward_trainer(job: Job, data: Dataset, **settings: Any) -> Any:
    from trl import RewardConfig, RewardTrainer

    config = RewardConfig(**arguments(job, num_train_epochs=1) | settings)
    return RewardTrainer(load(job, scalar=True), config, train_dataset=data, processing_class=job.tokenizer())


def reward(job: Job) -> dict[str, Any]:
    data, clock = pairs([(*question, 0) for question in job.questions()]), Clock(job)
    train(reward_trainer(job, data, per_device_train_batch_size=3 * job.batch), clock.tick)
    return clock.result()


def race(goal: Goal, trainer: Any) -> dict[str, Any]:
    batch, weights = trainer.args.per_device_train_batch_size, trainer.model.base_model.state_dict
    train(trainer, lambda step: goal.is_settled(step * batch, weights))
    return goal.result


def race_dpo(job: Job) -> dict[str, Any]:
    from trl import DPOConfig, DPOTrainer

    data = pairs((goal := Goal(job)).picks())
    goal.start()
    config, reference = DPOConfig(**arguments(job, num_train_epochs=2)), load(job, trained=False)
    return race(
        goal, DPOTrainer(load(job), reference, config, train_dataset=data, processing_class=job.tokenizer())
    )


def race_grpo(job: Job) -> dict[str, Any]:
    """A reward model from the picks, and then GRPO on 4 replies a prompt."""
    from trl import GRPOConfig, GRPOTrainer

    data = pairs((goal := Goal(job)).picks())
    goal.start()
    (scorer := reward_trainer(job, data, learning_rate=1e-4)).train()
    settings = {"num_generations": 4, "max_completion_length": job.reply_tokens, "temperature": TEMPERATURE}
    trainer = GRPOTrainer(
        model=load(job),
        reward_funcs=scorer.model.eval(),
        reward_processing_classes=job.tokenizer(),
        args=GRPOConfig(**arguments(job, **settings, beta=0.1, max_steps=job.steps, disable_dropout=True)),
        train_dataset=Dataset.from_dict({"prompt": goal.prompts}),
        processing_class=job.tokenizer(),
    )
    return race(goal, trainer)


if __name__ == "__main__":
    serve(ppo, sample, reward, race_dpo, race_grpo)
