import json
import math
import subprocess
import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from PIL import Image

from preftune.errors import PreftuneError
from preftune.toys import tasks
from preftune.toys.agent import Agent, entropy, restrict
from preftune.toys.compare import compare_masking
from preftune.toys.lane import LANE_IDS
from preftune.toys.outputs import run_task
from preftune.toys.preferences import LearnedReward, steadiest
from preftune.toys.reinforce import reinforce_loss
from preftune.toys.road import ACCELERATE, BRAKE, KEEP, LEFT, RIGHT, build_road
from preftune.toys.rollouts import Driver, Rollout, evaluate
from preftune.toys.training import prepare, train


class ThreeSteps(gym.Env):
    """Observes its step count."""

    observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2)

    def __init__(self, is_true_end=False, stuck_at=3):
        self.is_true_end, self.stuck_at = is_true_end, stuck_at

    def reset(self, *, seed=None, options=None):
        self.count = -1
        observation, *_, info = self.step(0)
        return observation, info

    def step(self, action):
        self.count += 1
        ends, info = self.count == 3, {"action_mask": np.full(2, self.count != self.stuck_at)}
        return np.float32([self.count]), 1.0, ends and self.is_true_end, ends and not self.is_true_end, info


def roll_out(steps, **options):
    agent = Agent([1, 2], "relu")
    driver = Driver(gym.vector.SyncVectorEnv([lambda: ThreeSteps(**options)]), 0)
    return agent, driver.roll_out(agent, steps, torch.Generator())


@pytest.mark.parametrize(("is_true_end", "target"), [(False, 10), (True, 1)])
def test_two_episodes_give_six_transitions_and_only_a_time_limit_bootstraps(is_true_end, target):
    agent, rollout = roll_out(8, is_true_end=is_true_end)
    agent.values = lambda observations: (observations[..., 0] == 3) * 10 * 0.1  # values are in units of 1 - γ
    _, experience = prepare(agent, rollout, replace(tasks.CARTPOLE, gamma=0.9))
    assert len(experience.returns) == 6
    assert (experience.returns[[2, 5]] / 0.1).tolist() == pytest.approx([target] * 2)


def test_a_mask_that_allows_nothing_names_the_step():
    with pytest.raises(PreftuneError, match="step 2 of environment 0"):
        roll_out(8, stuck_at=2)


def test_masked_entropy_and_gradients():
    logits, legal = torch.zeros(5, requires_grad=True), torch.tensor([True, False, False, True, False])
    logprobs = restrict(logits, legal).log_softmax(-1)
    assert entropy(logprobs).item() == pytest.approx(math.log(2))
    (entropy(logprobs) + logprobs[0]).backward()
    assert logits.grad.tolist() == pytest.approx([0.5, 0, 0, -0.5, 0])


@pytest.mark.parametrize("masked", [True, False])
def test_an_illegal_favourite_is_never_chosen_under_the_mask(tmp_path, masked):
    task = tasks.lane(0, masked=masked)
    task.agent.actor[-1].bias.data[LEFT] = 1e4
    task.agent.save(tmp_path / "policy")
    envs = gym.make_vec(task.env_id, 20)
    counts = [
        evaluate(agent, envs, 0).illegal_actions for agent in (task.agent, Agent.load(tmp_path / "policy"))
    ]
    counts += [next(task.updates).illegal_actions for _ in range(2)]
    assert [count == 0 for count in counts] == [masked] * 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env_id", LANE_IDS.values())
def test_the_lane_passes_the_checker_and_its_vector_form_equals_it(env_id):
    check_env(gym.make(env_id).unwrapped)
    agent = Agent([gym.make(env_id).observation_space.shape[0], 5], "relu", masked=False)
    fast, plain = (
        Driver(gym.make_vec(env_id, 1, mode), 3).roll_out(agent, 50, torch.Generator().manual_seed(0))
        for mode in ("vector_entry_point", "sync")
    )
    torch.testing.assert_close(fast, plain)


def test_the_rules_and_the_optimum_by_hand():
    road = build_road(traffic=False)
    for (lane, speed), legal, rewards in zip(road.observations, road.legal, road.rewards, strict=True):
        assert legal.tolist() == [lane > 0, lane < 2, speed < 2, speed > 0, True]
        assert (rewards[~legal] == -1).all()
    # Lost on the way to the centre at full speed, from speeds 0, 1 and 2:
    centre, side = 0.5 + 0 + 0, (0.85 + 0.5) + 0.5 + 0
    assert road.expected_return() == pytest.approx(20 - (centre + 2 * side) / 9)


def test_traffic_forbids_entering_a_taken_cell():
    road = build_road(traffic=True)
    state = road.observations.tolist().index([1, 1, 1, 1, 0, 0, 0, 0])
    assert road.legal[state, [LEFT, RIGHT, ACCELERATE, BRAKE, KEEP]].tolist() == [0, 1, 0, 1, 0]
    assert road.legal.any(1).all()


def test_the_exact_return_equals_the_simulated_one():
    task = tasks.lane(0, traffic=True)
    for _ in range(5):
        next(task.updates)
    simulated = evaluate(task.agent, gym.make_vec(task.env_id, 10_000), 0).mean_return
    assert simulated == pytest.approx(task.score(), abs=0.1)


def test_the_reinforce_gradient_by_hand():
    real, logits = torch.tensor([[True, True, False]]), torch.zeros(1, 3, requires_grad=True)
    rollout = Rollout(None, None, torch.tensor([[0, 1, 1]]), torch.ones(1, 3), None, None, real)
    reinforce_loss(logits, rollout).backward()
    # Returns 1.95 and 1 normalise to 1 and -1; sigmoid minus target is -0.5 and 0.5.
    assert logits.grad[0].tolist() == pytest.approx([-0.25, -0.25, 0])


@pytest.mark.parametrize(("method", "mark"), [("ppo", 475), ("preferences", 450), ("reinforce", 150)])
def test_cartpole_is_learned(tmp_path, method, mark):
    task = tasks.cartpole(0, method)
    result = run_task(task._replace(stop_at=200) if method == "reinforce" else task, 0, tmp_path)
    assert result["mean_return"] >= mark
    assert Image.open(tmp_path / "agent.gif").n_frames > 20


def test_with_the_labelers_taste_reversed_the_pole_falls():
    agent = tasks.cartpole(0).agent
    reward = LearnedReward(agent.scale, 0, lambda clips: steadiest(clips.abs().amax((0, 1, 2)) - clips.abs()))
    list(train(agent, replace(tasks.PREFERENCES, iterations=20), 0, reward))
    assert evaluate(agent, gym.make_vec("CartPole-v1", 20), 0).mean_return < 50


def test_only_plain_ppo_acts_illegally(tmp_path):
    results = compare_masking(range(2), False, tmp_path)
    assert results["masked"]["illegal_actions"] == 0 < results["plain"]["illegal_actions"]
    assert Image.open(tmp_path / "compare.png").width > 500


@pytest.mark.parametrize(("options", "share"), [([], 0.99), (["--traffic"], 0.97)])
def test_the_lane_command(tmp_path, options, share):
    command = [sys.executable, "-m", "preftune", "toy", "lane", "--seed", "1", "--dir", tmp_path, *options]
    assert "0 illegal actions" in subprocess.check_output(command, text=True)
    result = json.loads((tmp_path / "eval.json").read_text())
    assert result["share_of_optimum"] >= share
    assert result["illegal_actions_in_training"] == 0
    assert {"policy.safetensors", "curve.png", "agent.gif"} <= {path.name for path in tmp_path.iterdir()}
