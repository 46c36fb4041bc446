"""PPO for an `Agent`: roll out, estimate advantages, and hand them to the shared update loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import gymnasium as gym
import torch
from torch import Tensor

from preftune.compute.optimizer import MasterAdam
from preftune.ppo.advantages import Transitions, gae
from preftune.ppo.masked import whiten
from preftune.ppo.update import Experience, Prediction, UpdateSettings, update
from preftune.toys.agent import Agent, entropy
from preftune.toys.rollouts import Driver, Rollout


@dataclass(frozen=True)
class Recipe:
    """Many environments and few steps: a step costs nearly the same for 1 of them as for 100."""

    env_id: str
    envs: int
    steps: int
    iterations: int
    lr: float
    gamma: float
    lam: float
    update: UpdateSettings


def train(
    agent: Agent, recipe: Recipe, seed: int, relabel: Callable[[Rollout], Rollout] = lambda rollout: rollout
) -> Iterator[Rollout]:
    """Yields each rollout after learning from it. `relabel` can put other rewards in first."""
    driver = Driver(gym.make_vec(recipe.env_id, recipe.envs), seed)
    generator = torch.Generator().manual_seed(seed)
    optimizer = MasterAdam(agent.parameters(), lr=recipe.lr, eps=1e-8)

    def iterate(iteration: int) -> Rollout:
        rollout = driver.roll_out(agent, recipe.steps, generator)
        optimizer.lr = recipe.lr * (1 - iteration / recipe.iterations)
        update(*prepare(agent, relabel(rollout), recipe), optimizer, recipe.update, generator)
        return rollout

    return map(iterate, range(recipe.iterations))


@torch.no_grad()
def prepare(
    agent: Agent, rollout: Rollout, recipe: Recipe
) -> tuple[Callable[[Tensor], Prediction], Experience]:
    """One row for each real transition."""
    real, values = rollout.real, agent.values(rollout.observations)
    transitions = Transitions(values[:, 1:], rollout.terminated, rollout.truncated)
    # This scale keeps values near 1 whatever the horizon.
    rewards = rollout.rewards * (1 - recipe.gamma)
    estimates = gae(
        rewards, values[:, :-1], real, gamma=recipe.gamma, lam=recipe.lam, transitions=transitions
    )
    observations, actions = rollout.observations[:, :-1][real], rollout.actions[real][:, None]
    legal = None if rollout.legal is None else rollout.legal[real]

    def predict(rows: Tensor) -> Prediction:
        seen = observations[rows]
        logprobs = agent.logits(seen, None if legal is None else legal[rows]).log_softmax(-1)
        spread = entropy(logprobs) if recipe.update.entropy_weight else None
        return Prediction(logprobs.gather(1, actions[rows])[:, 0], agent.values(seen), spread)

    before = predict(torch.arange(len(actions)))
    advantages, returns = whiten(estimates.advantages, real)[real], estimates.returns[real]
    return predict, Experience(before.logprobs, before.values, advantages, returns, real[real])
