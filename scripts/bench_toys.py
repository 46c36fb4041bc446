"""Training time to each toy's mark, beside Stable-Baselines3, on one thread in one process.

    pip install stable-baselines3 sb3-contrib
    python scripts/bench_toys.py

Both sides are checked against the mark after every update, by the same code and off the clock.
The peer runs with several settings, ours among them, and its fastest median counts.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import gymnasium as gym
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper
from torch import Tensor

from preftune.digest import derive_seed
from preftune.toys import tasks
from preftune.toys.agent import restrict
from preftune.toys.rollouts import evaluate
from preftune.toys.tasks import Task
from preftune.toys.training import Recipe

GIVE_UP_SECONDS = 10


def like(recipe: Recipe, width: int, activation: type[torch.nn.Module]) -> dict[str, Any]:
    return {
        "envs": recipe.envs,
        "n_steps": recipe.steps,
        "batch_size": recipe.envs * recipe.steps,
        "n_epochs": recipe.update.epochs,
        "learning_rate": recipe.lr,
        "clip_range": recipe.update.clip,
        "gamma": recipe.gamma,
        "gae_lambda": recipe.lam,
        "ent_coef": recipe.update.entropy_weight,
        "policy_kwargs": {"net_arch": {"pi": [width], "vf": [64]}, "activation_fn": activation},
    }


# The RL Baselines3 Zoo's for CartPole-v1, without its slow decay of learning rate and clip range.
ZOO = {"envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "learning_rate": 1e-3}
ZOO |= {"gamma": 0.98, "gae_lambda": 0.8}
QUICK = ZOO | {"envs": 16, "batch_size": 512, "n_epochs": 5, "learning_rate": 5e-3}
CARTPOLE_PEERS = {"zoo": ZOO, "quick": QUICK, "as ours": like(tasks.CARTPOLE, 32, torch.nn.Tanh)}
LANE_PEERS = {
    "zoo": ZOO,
    "quick": QUICK | {"n_steps": 16, "batch_size": 256, "gamma": 0.5},
    "as ours": like(tasks.LANE, 64, torch.nn.ReLU),
    "as ours, fewer envs": like(replace(tasks.LANE, envs=32, steps=4, lr=0.02), 64, torch.nn.ReLU),
}


class Scaled(VecEnvWrapper):
    """Gives the peer the same input scaling as our agent has."""

    def __init__(self, envs: Any, centre: float, scale: Any) -> None:
        super().__init__(envs)
        self.apply = lambda observations: (observations - centre) / scale

    def reset(self) -> Any:
        return self.apply(self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0]:
            infos[index]["terminal_observation"] = self.apply(infos[index]["terminal_observation"])
        return self.apply(observations), rewards, dones, infos


def peer_task(make: Callable[[int], Task], algorithm: Any, settings: dict[str, Any], seed: int) -> Task:
    """Our task, with the peer's network behind the agent and the peer's training behind the updates."""
    task, settings = make(seed), dict(settings)
    centre, scale = task.agent.centre, task.agent.scale.numpy()
    envs = Scaled(make_vec_env(lambda: gym.make(task.env_id), settings.pop("envs"), seed), centre, scale)
    model = algorithm("MlpPolicy", envs, seed=seed, device="cpu", **settings)

    def logits(observations: Tensor, legal: Tensor | None) -> Tensor:
        return restrict(
            model.policy.action_net(
                model.policy.mlp_extractor.forward_actor((observations - centre) / task.agent.scale)
            ),
            legal,
        )

    _, callback = model._setup_learn(10**9, None)  # off the clock, as our set-up is

    def updates() -> Iterator[Any]:
        while True:
            model.collect_rollouts(model.env, callback, model.rollout_buffer, n_rollout_steps=model.n_steps)
            model.train()
            yield None

    task.agent.logits = logits  # type: ignore[method-assign]
    return task._replace(updates=updates())


def seconds_to(task: Task, share: float) -> float:
    spent, start = 0.0, time.perf_counter()
    for _ in task.updates:
        spent += time.perf_counter() - start
        if task.score() >= share * task.best_score:
            return spent
        if spent > GIVE_UP_SECONDS:
            break
        start = time.perf_counter()
    return math.inf


def race(name: str, make: Callable[[int], Task], share: float, peers: dict[str, Any], seeds: range) -> None:
    medians = {}
    for runner, factory in {"preftune": make, **peers}.items():
        next(factory(0).updates)  # first calls load code
        times = [seconds_to(factory(seed), share) for seed in seeds]
        medians[runner], reached = median(times), sum(map(math.isfinite, times))
        print(f"{name}, {runner}: median {medians[runner]:.3g} s, {reached} of {len(seeds)} reach the mark")
    print(f"{name}: {min(medians[peer] for peer in peers) / medians['preftune']:.1f}x the best peer\n")


def results(name: str, make: Callable[[int], Task], seeds: range) -> None:
    """As `preftune toy` trains and evaluates."""
    returns, shares, illegal = [], [], 0
    for seed in seeds:
        last = tasks.learn(task := make(seed))[-1]
        final = evaluate(task.agent, gym.make_vec(task.env_id, tasks.EPISODES), derive_seed(seed, "test"))
        returns.append(round(final.mean_return, 1))
        shares.append(last.score / task.best_score)
        illegal += last.illegal_actions + final.illegal_actions
    print(f"{name}: returns {returns}, lowest share of the optimum {min(shares):.1%}, {illegal} illegal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    contests: list[tuple[str, Callable[[int], Task], float, Any, dict[str, Any]]] = [
        ("cart-pole", tasks.cartpole, 0.95, PPO, CARTPOLE_PEERS),
        ("lane", tasks.lane, 0.99, MaskablePPO, LANE_PEERS),
    ]
    for name, make, share, algorithm, choices in contests:
        peers = {f"SB3 {key}": partial(peer_task, make, algorithm, value) for key, value in choices.items()}
        race(name, make, share, peers, seeds)
    results("cart-pole", tasks.cartpole, seeds)
    results("cart-pole from preferences", partial(tasks.cartpole, method="preferences"), seeds)
    results("cart-pole by REINFORCE", partial(tasks.cartpole, method="reinforce"), seeds)
    results("lane", tasks.lane, seeds)
    results("lane with traffic", partial(tasks.lane, traffic=True), seeds)


if __name__ == "__main__":
    main()
