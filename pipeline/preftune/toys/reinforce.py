"""REINFORCE on whole episodes: the textbook baseline for cart-pole."""

from collections.abc import Iterator

import gymnasium as gym
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from preftune.ppo.advantages import discounted_sums
from preftune.ppo.masked import masked_mean, whiten
from preftune.toys.agent import Agent
from preftune.toys.rollouts import Driver, Rollout

LEFT = 0
EPISODES_AN_UPDATE = 10
UPDATES = 300
GAMMA = 0.95
LR = 0.01


def reinforce(agent: Agent, env_id: str, seed: int) -> Iterator[Rollout]:
    envs, generator = gym.make_vec(env_id, EPISODES_AN_UPDATE), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(agent.actor.parameters(), LR)
    for update in range(UPDATES):
        rollout = Driver(envs, seed * UPDATES + update).roll_out(agent, None, generator)
        optimizer.zero_grad()
        reinforce_loss(agent.logits(rollout.observations[:, :-1], None)[..., LEFT], rollout).backward()
        optimizer.step()
        yield rollout


def reinforce_loss(left_logits: Tensor, rollout: Rollout) -> Tensor:
    """The cross-entropy against each action taken, weighted by its normalised discounted return."""
    real, went_left = rollout.real, (rollout.actions == LEFT).float()
    weights = whiten(discounted_sums(rollout.rewards * real, real * GAMMA), real)
    surprise = binary_cross_entropy_with_logits(left_logits, went_left, reduction="none")
    return masked_mean(weights * surprise, real)
