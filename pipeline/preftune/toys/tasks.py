"""Each toy task: its agent, how it learns, and how it is scored along the way."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import gymnasium as gym
import torch

from preftune.digest import derive_seed
from preftune.ppo.update import UpdateSettings
from preftune.toys.agent import Agent
from preftune.toys.lane import LANE_IDS
from preftune.toys.preferences import LearnedReward
from preftune.toys.reinforce import reinforce
from preftune.toys.road import CHANGES, build_road
from preftune.toys.rollouts import Rollout, evaluate
from preftune.toys.training import Recipe, train

EPISODES = 100  # in an evaluation
_UPDATE = UpdateSettings(epochs=4, value_clip=None, value_weight=0.5)
CARTPOLE = Recipe(
    "CartPole-v1", envs=32, steps=32, iterations=100, lr=0.01, gamma=0.98, lam=0.95, update=_UPDATE
)
CARTPOLE_SCALE = [1.0, 1.0, 0.1, 1.0]
PREFERENCES = replace(CARTPOLE, envs=64, iterations=60, lam=0.9)
# Without an entropy bonus, a policy can settle in a side lane before it has tried the centre.
LANE = Recipe(
    LANE_IDS[False],
    envs=128,
    steps=3,
    iterations=60,
    lr=0.04,
    gamma=0.5,
    lam=0.5,
    update=replace(_UPDATE, epochs=3, clip=0.3, entropy_weight=0.05),
)
TRAFFIC = Recipe(
    LANE_IDS[True],
    envs=256,
    steps=8,
    iterations=200,
    lr=0.01,
    gamma=0.8,
    lam=0.3,
    update=replace(_UPDATE, entropy_weight=0.2),
)


class Task(NamedTuple):
    env_id: str
    agent: Agent
    updates: Iterator[Rollout]  # each item trains the agent a little further
    score: Callable[[], float]  # the greedy agent's mean return
    best_score: float
    stop_at: float | None  # a score that ends training early


class Point(NamedTuple):
    """On a learning curve. The counts are totals so far."""

    steps: int
    score: float
    illegal_actions: int


def cartpole(seed: int, method: Literal["ppo", "reinforce", "preferences"] = "ppo") -> Task:
    torch.manual_seed(seed)
    env_id, stop_at = CARTPOLE.env_id, 499.0
    agent = (
        Agent([4, 4, 1], "elu") if method == "reinforce" else Agent([4, 32, 2], "tanh", scale=CARTPOLE_SCALE)
    )
    if method == "preferences":
        updates = train(agent, PREFERENCES, seed, LearnedReward(agent.scale, seed))
    else:
        updates = reinforce(agent, env_id, seed) if method == "reinforce" else train(agent, CARTPOLE, seed)
    envs = gym.make_vec(env_id, EPISODES)

    def score() -> float:
        return evaluate(agent, envs, derive_seed(seed, "validation")).mean_return

    # Stopping on the true return would let it leak into learning from preferences.
    return Task(env_id, agent, updates, score, 500, None if method == "preferences" else stop_at)


def lane(seed: int, *, traffic: bool = False, masked: bool = True) -> Task:
    torch.manual_seed(seed)
    road, recipe = build_road(traffic), TRAFFIC if traffic else LANE
    agent = Agent([road.observations.shape[1], 64, len(CHANGES)], "relu", masked, centre=0 if traffic else 1)

    def score() -> float:
        actions = agent.act(torch.from_numpy(road.observations), torch.from_numpy(road.legal), None)
        return road.expected_return(actions.numpy())

    best = road.expected_return()
    return Task(recipe.env_id, agent, train(agent, recipe, seed), score, best, 0.999 * best)


def learn(task: Task) -> list[Point]:
    curve = [Point(0, task.score(), 0)]
    for rollout in task.updates:
        steps, _, illegal = curve[-1]
        curve.append(Point(steps + int(rollout.real.sum()), task.score(), illegal + rollout.illegal_actions))
        if task.stop_at is not None and curve[-1].score >= task.stop_at:
            break
    return curve
