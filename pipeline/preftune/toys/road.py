"""The lane task's rules as tables, which the environments and the exact solution both read.

A state is a lane and a speed. With traffic it also tells which cells of the next two rows hold a car.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

LEFT, RIGHT, ACCELERATE, BRAKE, KEEP = range(5)
CHANGES = [(-1, 0), (1, 0), (0, 1), (0, -1), (0, 0)]  # of lane and speed, for each action
CENTRE, TOP_SPEED = 1, 2
SIDE_LANE_SHARE = 0.3  # of the centre lane's reward
ILLEGAL_REWARD = -1.0
EPISODE_STEPS = 20
TRAFFIC_ROWS = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (0, 1, 1)]  # equally likely


@dataclass(frozen=True)
class Road:
    """Every state is as likely to start an episode."""

    observations: np.ndarray  # [state, feature]
    legal: np.ndarray  # [state, action]
    rewards: np.ndarray  # [state, action]
    successors: np.ndarray  # [state, action, outcome], equally likely

    def start(self, rng: np.random.Generator, count: int | None = None) -> np.ndarray:
        return np.asarray(rng.integers(len(self.legal), size=count))

    def move(self, rng: np.random.Generator, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.successors[states, actions, rng.integers(self.successors.shape[2], size=states.shape)]

    def expected_return(self, actions: np.ndarray | None = None) -> float:
        """By dynamic programming: of taking `actions[state]`, or else of the best play."""
        values = np.zeros(len(self.legal))
        for _ in range(EPISODE_STEPS):
            worth = self.rewards + values[self.successors].mean(2)
            values = worth.max(1) if actions is None else worth[np.arange(len(values)), actions]
        return float(values.mean())


@cache
def build_road(traffic: bool) -> Road:
    rows: list[tuple[int, ...]] = [*TRAFFIC_ROWS] if traffic else [()]
    states = list(product(range(3), range(TOP_SPEED + 1), rows, rows))
    number = {state: index for index, state in enumerate(states)}
    legal, rewards = np.zeros((len(states), len(CHANGES)), dtype=bool), np.zeros((len(states), len(CHANGES)))
    successors = np.zeros((*legal.shape, len(rows)), dtype=np.int64)
    for (index, (lane, speed, near, far)), action in product(enumerate(states), range(len(CHANGES))):
        after = lane + CHANGES[action][0], speed + CHANGES[action][1]
        # Braking or standing enters no cell, so some action is always legal.
        stays_back = action == BRAKE or (action == KEEP and speed == 0)
        is_legal = (*after, near, far) in number and (stays_back or not traffic or not near[after[0]])
        new_lane, new_speed = after if is_legal else (lane, speed)
        pace = new_speed / TOP_SPEED * (1 if new_lane == CENTRE else SIDE_LANE_SHARE)
        legal[index, action], rewards[index, action] = is_legal, pace if is_legal else ILLEGAL_REWARD
        successors[index, action] = [number[new_lane, new_speed, far, row] for row in rows]
    observations = np.array(
        [(lane, speed, *near, *far) for lane, speed, near, far in states], dtype=np.float32
    )
    return Road(observations, legal, rewards, successors)
