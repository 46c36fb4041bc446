"""A policy over discrete actions that can obey a mask, and its critic."""

import json
import math
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import pad

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU}
CRITIC_WIDTH = 64


def network(sizes: list[int], activation: str) -> nn.Sequential:
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), ACTIVATIONS[activation]())]
    return nn.Sequential(*layers[:-1])


def restrict(logits: Tensor, legal: Tensor | None) -> Tensor:
    """f(s) + log m(a)."""
    return logits if legal is None else logits.where(legal, -math.inf)


def entropy(logprobs: Tensor) -> Tensor:
    """A masked action adds 0, where 0 · log 0 would be NaN."""
    return -(logprobs.exp() * logprobs.nan_to_num(neginf=0)).sum(-1)


class Agent(nn.Module):
    """With a single output, its sigmoid is the probability of action 0 out of two."""

    def __init__(
        self,
        sizes: list[int],
        activation: str,
        masked: bool = True,
        scale: list[float] | None = None,
        centre: float = 0,
    ) -> None:
        """Observations are shifted by `centre` and divided by `scale`. Unless `masked`, masks are ignored."""
        super().__init__()
        self.design: dict[str, Any] = {
            "sizes": sizes,
            "activation": activation,
            "masked": masked,
            "scale": scale,
            "centre": centre,
        }
        self.masked, self.centre, self.scale = masked, centre, torch.tensor(scale or 1.0)
        self.actor = network(sizes, activation)
        self.critic = network([sizes[0], CRITIC_WIDTH, 1], "relu")

    def logits(self, observations: Tensor, legal: Tensor | None) -> Tensor:
        logits = self.actor((observations - self.centre) / self.scale)
        if logits.shape[-1] == 1:
            logits = pad(logits, (0, 1))
        return restrict(logits, legal if self.masked else None)

    def values(self, observations: Tensor) -> Tensor:
        return self.critic((observations - self.centre) / self.scale)[..., 0]

    def act(self, observations: Tensor, legal: Tensor | None, generator: torch.Generator | None) -> Tensor:
        """Greedy without a generator."""
        logits = self.logits(observations, legal)
        if generator is None:
            return logits.argmax(-1)
        return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]

    def save(self, path: Path) -> None:
        save_file(self.state_dict(), path, {"design": json.dumps(self.design)})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        with safe_open(path, "pt") as file:
            agent = cls(**json.loads(file.metadata()["design"]))
        agent.load_state_dict(load_file(path))
        return agent
