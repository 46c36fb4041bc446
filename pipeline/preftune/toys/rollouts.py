"""An agent's steps in a Gymnasium vector environment."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from preftune.errors import PreftuneError
from preftune.toys.agent import Agent


class Rollout(NamedTuple):
    """[environment, time]. After an episode's end Gymnasium spends a step on the reset: it is not `real`."""

    observations: Tensor  # one more than the steps, so an episode's final state is among them
    legal: Tensor | None
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    real: Tensor

    @property
    def illegal_actions(self) -> int:
        if self.legal is None:
            return 0
        return int((self.real & ~self.legal.gather(-1, self.actions[..., None])[..., 0]).sum())


class Driver:
    """Carries on from one rollout to the next. An environment gives its mask as `info["action_mask"]`."""

    def __init__(self, envs: VectorEnv, seed: int) -> None:
        self.envs, self.steps = envs, 0
        self.observations, self.info = envs.reset(seed=seed)
        self.has_ended = np.zeros(envs.num_envs, dtype=bool)

    @torch.no_grad()
    def roll_out(self, agent: Agent, steps: int | None, generator: torch.Generator | None) -> Rollout:
        """With `steps` None: until each environment has ended an episode, and only those steps are real."""
        rows: list[tuple[Any, ...]] = []
        observations = [self.observations]
        while len(rows) < steps if steps else not self.has_ended.all():
            legal = self._legal()
            actions = agent.act(
                torch.from_numpy(self.observations),
                None if legal is None else torch.from_numpy(legal),
                generator,
            ).numpy()
            self.observations, rewards, terminated, truncated, self.info = self.envs.step(actions)
            rows.append((legal, actions, rewards.astype(np.float32), terminated, truncated, ~self.has_ended))
            observations.append(self.observations)
            self.has_ended = terminated | truncated | (False if steps else self.has_ended)
            self.steps += 1
        columns = [observations, *zip(*rows, strict=True)]
        return Rollout._make(None if c[0] is None else torch.from_numpy(np.stack(c, 1)) for c in columns)

    def _legal(self) -> np.ndarray | None:
        legal = self.info.get("action_mask")
        if legal is not None and not (has_choice := legal.any(1) | self.has_ended).all():
            raise PreftuneError(f"step {self.steps} of environment {has_choice.argmin()} has no legal action")
        # The action at a reset step is ignored, so a final state may forbid them all.
        return None if legal is None else legal.astype(bool) | self.has_ended[:, None]


class Evaluation(NamedTuple):
    mean_return: float
    illegal_actions: int


def evaluate(agent: Agent, envs: VectorEnv, seed: int) -> Evaluation:
    """One greedy episode in each environment."""
    rollout = Driver(envs, seed).roll_out(agent, None, None)
    return Evaluation(float((rollout.rewards * rollout.real).sum(1).mean()), rollout.illegal_actions)
