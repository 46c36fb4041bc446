"""What a toy run leaves in its folder: the policy, a learning curve, an animation and its evaluation."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from PIL import Image

from preftune.data.files import write_json
from preftune.digest import derive_seed
from preftune.report.plots import COLOURS, panels
from preftune.toys.agent import Agent
from preftune.toys.rollouts import evaluate
from preftune.toys.tasks import EPISODES, Point, Task, learn

MAX_FRAMES = 125


def run_task(task: Task, seed: int, folder: Path) -> dict[str, Any]:
    """Train, save, and evaluate the saved policy on episodes that training never saw."""
    folder.mkdir(parents=True, exist_ok=True)
    curve = learn(task)
    task.agent.save(folder / "policy.safetensors")
    agent = Agent.load(folder / "policy.safetensors")
    _plot(curve, task.best_score, folder / "curve.png")
    _animate(agent, task.env_id, seed, folder / "agent.gif")
    final = evaluate(agent, gym.make_vec(task.env_id, EPISODES), derive_seed(seed, "test"))
    result = final._asdict() | {
        "episodes": EPISODES,
        "share_of_optimum": curve[-1].score / task.best_score,
        "training_steps": curve[-1].steps,
        "illegal_actions_in_training": curve[-1].illegal_actions,
    }
    write_json(folder / "eval.json", result)
    return result


def _plot(curve: list[Point], best: float, path: Path) -> None:
    figure, (panel,) = panels(["Greedy mean return"], "Environment steps", columns=1)
    panel.plot([point.steps for point in curve], [point.score for point in curve], color=COLOURS[0])
    panel.axhline(best, color=COLOURS[1], linestyle="--", label="optimum")
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)


def _animate(agent: Agent, env_id: str, seed: int, path: Path) -> None:
    with gym.make(env_id, render_mode="rgb_array") as env:
        assert env.spec and env.spec.max_episode_steps
        stride = max(1, env.spec.max_episode_steps // MAX_FRAMES)
        (observation, info), frames = env.reset(seed=seed), []
        for step in range(env.spec.max_episode_steps):
            if step % stride == 0:
                pixels: Any = env.render()
                frames.append(Image.fromarray(pixels))
            legal = torch.from_numpy(info["action_mask"]) if "action_mask" in info else None
            action = int(agent.act(torch.from_numpy(observation), legal, None))
            observation, _, has_ended, _, info = env.step(action)
            if has_ended:
                break
        milliseconds = 1000 * stride // env.metadata["render_fps"]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
