"""Supervised fine-tuning on reference replies, through TRL's SFTTrainer."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate import Accelerator
from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from preftune.compute import ranks
from preftune.compute.device import placement
from preftune.compute.memory import explaining_memory, fit_for_training
from preftune.config import Config
from preftune.lm import cpu_kernels, loading
from preftune.lm.chat import encode_prompts, end_of_turn
from preftune.lm.model import head_maker
from preftune.lm.token_head import TokenHead

IGNORED = -100  # TRL's label for a prompt's tokens and for padding


class ReplyTrainer(SFTTrainer):
    """TRL's loss, on the replies' positions only. Off a GPU, its own also scores every prompt token."""

    def __init__(self, head: TokenHead, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.head = head

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **totals: Any) -> Any:
        labels, weight = inputs.pop("labels")[:, 1:], self.head.weight
        model.eval()  # no dropout, as in every other stage
        # accelerate's settings are global and PPO shares them, so precision is set by hand.
        with torch.autocast(weight.device.type, torch.bfloat16, weight.dtype == torch.bfloat16):
            outputs = model(**inputs, use_cache=False, output_hidden_states=True, logits_to_keep=1)
        states = outputs.hidden_states[-1][:, :-1][labels != IGNORED].to(weight.dtype)
        logprobs = self.head.logprobs(states, labels[labels != IGNORED])
        # The count covers all ranks, whose gradients are then averaged.
        return -logprobs.sum() * self.accelerator.num_processes / totals["num_items_in_batch"]


def fine_tune(
    config: Config,
    examples: Sequence[tuple[str, str]],
    folder: Path | None = None,
    show: Callable[[float], None] = lambda share: None,
) -> float:
    """Learns the replies, not the prompts. Returns the mean loss."""
    settings, (device, dtype, _) = config.warm_start, placement(config)
    tokenizer = loading.load_tokenizer(config.model, config.sampling.template)
    model = loading.load_model(AutoModelForCausalLM, config.model, device)
    head = head_maker(model, config.model, temperature=1)(dtype)
    loading.unfreeze_blocks(model.base_model)
    rows = _encode(tokenizer, examples, config.sampling.max_tokens)
    batch = max(1, settings.batch // ranks.size())
    fits = fit_for_training(model.base_model, config.memory) // max(len(row["input_ids"]) for row in rows)
    microbatch = max(size for size in range(1, batch + 1) if batch % size == 0 and size <= max(1, fits))

    class Report(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            show(state.global_step / state.max_steps)

    Accelerator(mixed_precision="no")
    cpu_kernels.install(model.base_model, dtype)
    disable_progress_bars()
    with TemporaryDirectory() as scratch, explaining_memory("lower memory.microbatch_tokens"):
        arguments = SFTConfig(
            scratch,
            num_train_epochs=settings.epochs,
            learning_rate=settings.lr,
            per_device_train_batch_size=microbatch,
            gradient_accumulation_steps=batch // microbatch,
            activation_checkpointing=False,  # TRL's default is on, and `fit_for_training` has seen to it
            completion_only_loss=True,
            max_length=None,
            seed=config.seed % 2**32,
            bf16=False,
            use_cpu=device.type == "cpu",
            accelerator_config={"use_configured_state": True},
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = ReplyTrainer(
            head,
            model,
            arguments,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Report()],
        )
        trainer.remove_callback(PrinterCallback)
        loss = torch.tensor(trainer.train().training_loss / ranks.size(), device=device)
    ranks.add_up(loss)
    if folder:
        loading.save_pretrained(folder, model, tokenizer)
    return float(loss)


def _encode(tokenizer: Any, examples: Sequence[tuple[str, str]], limit: int) -> list[dict[str, list[int]]]:
    """Tokenised as sampling does it. A base model's reply follows a space."""
    prompts, replies = zip(*examples, strict=True)
    lead = "" if tokenizer.chat_template else " "
    end = end_of_turn(tokenizer) or [tokenizer.eos_token_id]
    encoded = tokenizer([lead + reply.strip() for reply in replies], add_special_tokens=False)["input_ids"]
    pairs = zip(encode_prompts(tokenizer, prompts), ((reply + end)[:limit] for reply in encoded), strict=True)
    return [{"input_ids": p + r, "completion_mask": [0] * len(p) + [1] * len(r)} for p, r in pairs]
