"""The peers' side of each job. `ppo` and `learn_ppo` need TRL 1.12.0, and the rest the current TRL.

Each trains fp32 weights under bf16 autocast where that is fast, with fused Adam, without gradient
checkpointing, and with the embedding tables frozen as preftune's are.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from goal import Goal
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback
from work import DEVICE, TEMPERATURE, Clock, Job, serve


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
        "activation_checkpointing": False,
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


def ppo_trainer(job: Job, prompts: list[str], reward_model: Any, **settings: Any) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = job.tokenizer()
    data = Dataset.from_dict({"input_ids": tokenizer(prompts).input_ids})
    fixed = {"response_length": job.reply_tokens, "temperature": TEMPERATURE, "num_sample_generations": 0}
    return PPOTrainer(
        args=PPOConfig(**arguments(job, **fixed, **settings)),
        processing_class=tokenizer,
        model=load(job),
        ref_model=load(job, trained=False),
        reward_model=reward_model,
        value_model=load(job, scalar=True),
        train_dataset=data,
        eval_dataset=data,
    )


def ppo(job: Job) -> dict[str, Any]:
    clock, episodes, reward = Clock(job), job.batch * job.steps, load(job, scalar=True, trained=False)
    train(
        ppo_trainer(job, job.prompts(episodes), reward, total_episodes=episodes, learning_rate=1e-6),
        clock.tick,
    )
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


def reward(job: Job) -> dict[str, Any]:
    from trl import RewardConfig, RewardTrainer

    pairs = [
        {"prompt": prompt, "chosen": best, "rejected": other}
        for prompt, (best, *others) in job.questions()
        for other in others
    ]
    config = RewardConfig(**arguments(job, per_device_train_batch_size=3 * job.batch, num_train_epochs=1))
    trainer = RewardTrainer(
        load(job, scalar=True),
        config,
        train_dataset=Dataset.from_list(pairs),
        processing_class=job.tokenizer(),
    )
    train(trainer, (clock := Clock(job)).tick)
    return clock.result()


class TextReward(nn.Module):
    """The race's reward, in the shape of the model that PPOTrainer expects."""

    base_model_prefix = "backbone"

    def __init__(self, goal: Goal) -> None:
        super().__init__()
        self.goal, self.score = goal, nn.Identity()

    def backbone(self, input_ids: Tensor, **ignored: Any) -> Any:
        replies = self.goal.tokenizer.batch_decode(input_ids[:, -self.goal.job.reply_tokens :])
        scores = torch.tensor(self.goal.score(replies), device=DEVICE)
        scores = (scores - self.goal.before.mean()) / self.goal.before.std()
        return SimpleNamespace(hidden_states=[scores[:, None, None].expand(*input_ids.shape, 1)])


def race(goal: Goal, trainer: Any, policy: Any) -> dict[str, Any]:
    goal.start()
    train(trainer, lambda step: goal.is_settled(step * goal.job.batch, policy.base_model.state_dict))
    return goal.result


def learn_ppo(job: Job) -> dict[str, Any]:
    goal = Goal(job)
    trainer = ppo_trainer(job, goal.prompts, TextReward(goal), total_episodes=job.batch * job.steps)
    return race(goal, trainer, trainer.policy_model)


def learn_online(job: Job) -> dict[str, Any]:
    """GRPO or RLOO, on 4 replies a prompt."""
    import trl

    goal, method = Goal(job), job.options.pop("method")
    mean, spread = float(goal.before.mean()), float(goal.before.std())

    def positivity(completions: list[str], **ignored: Any) -> list[float]:
        return [(score - mean) / spread for score in goal.score(completions)]

    settings = {"num_generations": 4, "max_completion_length": job.reply_tokens, "temperature": TEMPERATURE}
    trainer = getattr(trl, f"{method}Trainer")(
        model=load(job),
        reward_funcs=positivity,
        args=getattr(trl, f"{method}Config")(
            **arguments(job, **settings, max_steps=job.steps, disable_dropout=True)
        ),
        train_dataset=Dataset.from_dict({"prompt": goal.prompts}),
        processing_class=job.tokenizer(),
    )
    return race(goal, trainer, trainer.model)


if __name__ == "__main__":
    serve(ppo, sample, reward, learn_ppo, learn_online)
