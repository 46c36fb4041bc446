"""The lane task as Gymnasium environments. Importing this module registers them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from PIL import Image, ImageDraw

from preftune.toys.road import CHANGES, EPISODE_STEPS, TOP_SPEED, build_road

LANE_IDS = {False: "preftune/Lane-v0", True: "preftune/LaneTraffic-v0"}  # by traffic
CELL = 80  # pixels
Info = dict[str, Any]


class LaneEnv(gym.Env[np.ndarray, Any]):
    """Actions: left, right, accelerate, brake, keep. An illegal one costs 1 and moves nothing."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 3}  # noqa: RUF012

    def __init__(self, traffic: bool = False, render_mode: str | None = None) -> None:
        self.road, self.render_mode, self.state = build_road(traffic), render_mode, np.asarray(0)
        self.observation_space = gym.spaces.Box(self.road.observations.min(0), self.road.observations.max(0))
        self.action_space = gym.spaces.Discrete(len(CHANGES))

    def get_action_mask(self) -> np.ndarray:
        return self.road.legal[self.state].copy()

    action_masks = get_action_mask  # the name that sb3-contrib looks for

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.state = self.road.start(self.np_random)
        return self.road.observations[self.state].copy(), {"action_mask": self.get_action_mask()}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        reward = float(self.road.rewards[self.state, action])
        self.state = self.road.move(self.np_random, self.state, np.asarray(action))
        info = {"action_mask": self.get_action_mask()}
        return self.road.observations[self.state].copy(), reward, False, False, info

    def render(self) -> Any:
        lane, speed, *cells = self.road.observations[self.state].astype(int).tolist()
        image = Image.new("RGB", (3 * CELL, 3 * CELL + 32), "#334155")
        pen = ImageDraw.Draw(image)
        for x in (CELL, 2 * CELL):
            for y in range(8, 3 * CELL, 40):
                pen.line([x, y, x, y + 22], "#cbd5e1", 3)
        cars = [(cell % 3, 1 - cell // 3, "#f59e0b") for cell, is_taken in enumerate(cells) if is_taken]
        for column, row, colour in [*cars, (lane, 2, "#818cf8")]:
            x, y = column * CELL, row * CELL
            pen.rounded_rectangle([x + 22, y + 8, x + CELL - 22, y + CELL - 8], 10, colour)
        pen.text((8, 3 * CELL + 6), f"speed {speed} of {TOP_SPEED}", "white", font_size=16)
        return np.asarray(image)


class LaneVectorEnv(VectorEnv):
    """The same rules on arrays. All episodes are equally long, so they end and restart together."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int, traffic: bool = False, max_episode_steps: int = EPISODE_STEPS) -> None:
        single = LaneEnv(traffic)
        self.num_envs, self.road, self.limit = num_envs, single.road, max_episode_steps
        self.single_observation_space, self.single_action_space = (
            single.observation_space,
            single.action_space,
        )
        self.observation_space = batch_space(single.observation_space, num_envs)
        self.action_space = batch_space(single.action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.states, self.steps = self.road.start(self.np_random, self.num_envs), 0
        return self.road.observations[self.states], {"action_mask": self.road.legal[self.states]}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        never = np.zeros(self.num_envs, dtype=bool)
        if self.steps == self.limit:
            observations, info = self.reset()
            return observations, np.zeros(self.num_envs), never, never, info
        rewards = self.road.rewards[self.states, actions]
        self.states, self.steps = self.road.move(self.np_random, self.states, actions), self.steps + 1
        info = {"action_mask": self.road.legal[self.states]}
        return self.road.observations[self.states], rewards, never, never | (self.steps == self.limit), info


for has_traffic, env_id in LANE_IDS.items():
    gym.register(
        env_id,
        f"{__name__}:LaneEnv",
        vector_entry_point=f"{__name__}:LaneVectorEnv",
        max_episode_steps=EPISODE_STEPS,
        kwargs={"traffic": has_traffic},
    )
