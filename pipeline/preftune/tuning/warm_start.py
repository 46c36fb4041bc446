"""Supervised fine-tuning on replies to imitate, on the same passes through the model as PPO's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from preftune.compute import ranks
from preftune.compute.memory import explaining_training_memory, fit_for_training
from preftune.compute.optimizer import MasterAdam
from preftune.compute.seeding import seeded
from preftune.config import Config
from preftune.labels.store import Example
from preftune.lm.chat import end_of_turn
from preftune.lm.model import LanguageModel
from preftune.lm.packing import Group, groups_a_pass
from preftune.ppo.update import microbatches


def fine_tune(
    config: Config, examples: Sequence[Example], show: Callable[[float], None] = lambda share: None
) -> tuple[dict[str, Tensor], float]:
    """Learns the replies, not the prompts. Returns the trained weights by name, and the mean loss a token."""
    settings, generator = config.warm_start, seeded(config.seed, "warm start")
    model = LanguageModel.of(config, trainable=True, temperature=1)
    groups, tokens = (
        encode(model, examples, config.sampling.max_tokens),
        fit_for_training(model.trunk, config.memory),
    )
    lr = config.lora.warm_lr if model.base else settings.lr
    weights = map(model.trunk.get_parameter, model.exact_weights)
    optimizer = MasterAdam(weights, model.exact_weights.values(), lr=lr, max_grad_norm=1, eps=1e-8)
    orders = (torch.randperm(len(groups), generator=generator) for _ in range(settings.epochs))
    batches = [batch for order in orders for batch in microbatches(order, settings.batch)]
    total = torch.zeros(1, device=model.trunk.device)
    for step, batch in enumerate(batches):
        chosen = [groups[index] for index in batch]
        count = sum(len(group.replies[0]) for group in chosen)
        with explaining_training_memory(tokens):
            for rows in microbatches(
                ranks.share(batch), groups_a_pass(chosen, tokens, share=model.share_prompts)
            ):
                loss = -model.logprobs([groups[index] for index in rows]).logprobs.sum() / count
                optimizer.backward(loss)
                total += loss.detach()
            optimizer.lr = lr * (1 - step / len(batches))
            optimizer.step()
        show((step + 1) / len(batches))
    ranks.add_up(total)
    return dict(zip(model.exact_weights, optimizer.masters, strict=True)), float(total) / len(batches)


def encode(model: LanguageModel, examples: Sequence[Example], limit: int) -> list[Group]:
    """As sampling would give them. A base model's reply follows a space."""
    tokenizer = model.tokenizer
    lead, end = "" if tokenizer.chat_template else " ", end_of_turn(tokenizer) or [tokenizer.eos_token_id]
    replies = tokenizer([lead + reply.strip() for _, reply in examples], add_special_tokens=False)[
        "input_ids"
    ]
    prompts = model.encode([prompt for prompt, _ in examples])
    return [Group(prompt, [(reply + end)[:limit]]) for prompt, reply in zip(prompts, replies, strict=True)]
