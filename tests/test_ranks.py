"""Two CPU processes against one, started by the commands in the manual."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import weights
from safetensors.torch import load_file
from torch.testing import assert_close

from preftune import run_all, run_stage
from preftune.run.plan import Plan

pytestmark = pytest.mark.xdist_group("ranks")  # they share a port
MANUAL = (Path(__file__).parent.parent / "docs" / "your-task.md").read_text("utf-8")
ONE_NODE, ACCELERATE, TWO_NODES = re.findall(r"^(?:torchrun|accelerate) .*", MANUAL, re.MULTILINE)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
# On the second rank, it fails or dies once it has been called often enough.
FAILING = """
import os
calls = 0
def score(prompt, reply):
    global calls
    calls += 1
    if os.environ.get("RANK") == "1" and calls > int(os.environ.get("FAIL_AFTER", 10**9)):
        return float("nan")
    if os.environ.get("RANK") == "1" and calls > int(os.environ.get("DIE_AFTER", 10**9)):
        os.kill(os.getpid(), 9)
    return len(reply)
"""


def command(line, run, node=0):
    program, *arguments = shlex.split(line.replace("$NODE", str(node)).replace("$HOST", "127.0.0.1"))
    return [Path(sys.executable).with_name(program), *arguments[:-1], run.folder]


def on_two_ranks(run, line=ONE_NODE):
    return subprocess.run(command(line, run), capture_output=True, text=True, timeout=200)


# With 3 prompts a batch, the ranks' shares are uneven; in 3 minibatches, one rank's are always empty.
@pytest.mark.parametrize(("kind", "minibatches"), [("full", 3), ("auto", 1)])
def test_two_ranks_sample_and_learn_as_one_does(make_run, tiny, kind, minibatches):
    settings = {"ppo__batch": 12, "ppo__episodes": 36, "ppo__minibatches": minibatches, "ppo__epochs": 2}
    settings |= {"reward__kind": kind, "reward__batch": 3, "ppo__whiten_rewards": True, "ppo__adam_eps": 1e-5}
    settings |= {"reward__trunk_from": 8}
    one, two = make_run("one", **settings), make_run("two", **settings)
    run_all(one)
    done = on_two_ranks(two)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Tuned for") == 1
    assert Plan(two).picks == Plan(one).picks
    for name in ("reward", "policy"):
        assert_close(weights(two, name), weights(one, name), atol=2e-5, rtol=0)
    start = load_file(f"{tiny}/model.safetensors")
    assert max((weight - start[name]).abs().max() for name, weight in weights(one).items()) > 1e-3
    histories = [json.loads((run.folder / "policy" / "training.json").read_text()) for run in (one, two)]
    assert_close(*histories, atol=1e-3, rtol=1e-3)


def test_two_ranks_warm_start_as_one_does(make_run, tiny, tmp_path):
    rows = [{"prompt": f"Day {n}.", "gist": "It rained." * (1 + n % 3)} for n in range(60)]
    (tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"prompts__source": str(tmp_path / "posts.jsonl"), "prompts__reference": "gist"}
    settings |= {"warm_start__epochs": 3, "warm_start__examples": 8, "warm_start__lr": 0.01}
    one, two = make_run("one", **settings), make_run("two", **settings)
    run_stage(one, "sample")
    done = on_two_ranks(two, ACCELERATE)
    assert done.returncode == 0, done.stderr
    assert dict(two.state.records.warm_start.result) == pytest.approx(
        dict(one.state.records.warm_start.result), abs=1e-3
    )
    name, start = "transformer.h.0.mlp.c_fc.weight", load_file(f"{tiny}/model.safetensors")
    alone, together = (weights(run, "warm")[name] - start[name] for run in (one, two))
    assert (together - alone).norm() < 0.01 * alone.norm()


def test_two_nodes_report_an_error_survive_a_kill_and_resume_exactly(make_run, tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text(FAILING)
    settings = {"reward__kind": "function", "reward__function": f"{tmp_path}/failing:score"}
    settings |= {"ppo__episodes": 160, "ppo__checkpoint_seconds": 0}
    whole, broken = make_run("whole", **settings), make_run("broken", **settings)

    def on_two_nodes(**environment):
        with monkeypatch.context() as patch:
            for name, batches in environment.items():
                patch.setenv(name, str(64 + batches * 16))
            first, second = (
                subprocess.Popen(command(TWO_NODES, broken, node), stderr=subprocess.PIPE, text=True)
                for node in (0, 1)
            )
        said, _ = first.communicate(timeout=200)[1], second.communicate(timeout=200)
        return first.returncode, said

    assert "Error: the score is nan" in on_two_nodes(FAIL_AFTER=2)[1]
    code, said = on_two_nodes(DIE_AFTER=1)
    assert code and "Resuming PPO at episode 64" in said
    assert "Error: lost contact with another process" in said
    assert "Resuming PPO at episode 96" in on_two_nodes()[1]
    assert on_two_ranks(whole).returncode == 0
    assert_close(weights(broken), weights(whole), atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_of_the_channel_is_left_to_abort_the_exit(tmp_path):
    (tmp_path / "idle.py").write_text(
        "from pathlib import Path; from preftune.compute import ranks; ranks.launch(lambda: None)\n"
        "assert not any('gloo' in name.read_text() for name in Path('/proc/self/task').glob('*/comm'))"
    )
    done = subprocess.run([*TORCHRUN, tmp_path / "idle.py"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


UNEQUAL_MACHINES = """
import json, os, sys
import torch
from preftune.compute import device, memory, ranks
from preftune.config import Memory
from preftune.lm.loading import load_model
from preftune.reward.normalising import Samples, normalise
from transformers import AutoModel

rank = int(os.environ["RANK"])
device._fast_precisions = lambda chosen: {"bf16"} if rank == 0 else set()
memory.CPU_TOKENS = 2048 >> rank

def decide():
    tokens = memory.fit_for_training(load_model(AutoModel, sys.argv[1], torch.device("cpu")), Memory())
    gain = normalise(lambda prompts, replies: [0, 1 + rank], Samples(["p"], [["a", "b"]])).gain
    return ranks.gathered([str(device.choose_placement().dtype), tokens, gain])

ranks.launch(lambda: print(json.dumps(ranks.Shared(decide).local)))
"""


def test_unequal_ranks_agree_on_precision_microbatches_and_the_rewards_scale(tiny, tmp_path):
    (script := tmp_path / "unequal.py").write_text(UNEQUAL_MACHINES)
    done = subprocess.run([*TORCHRUN, script, tiny], capture_output=True, text=True, timeout=200)
    assert json.loads(done.stdout) == [["torch.float32", 1024, 2.0]] * 2, done.stderr
