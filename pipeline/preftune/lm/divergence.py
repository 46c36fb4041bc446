"""How far a tuned model has moved from the untuned one."""

import torch

from preftune.compute.memory import reading_tokens
from preftune.lm.packing import batches_by_size
from preftune.lm.sampling import Reply, Sampler


@torch.no_grad()
def mean_kl(policy: Sampler, reference: Sampler, prompts: list[str], draws: list[list[Reply]]) -> float:
    """The mean of log(π/ρ) over π's replies, in nats."""
    groups, total = policy.groups(prompts, draws), 0.0
    for batch in batches_by_size([group.size for group in groups], reading_tokens(policy.model.trunk.device)):
        chosen = [groups[index] for index in batch]
        ours, theirs = (sampler.model.logprobs(chosen).logprobs for sampler in (policy, reference))
        total += float((ours - theirs).sum())
    return total / sum(map(len, draws))
