import json
import signal
import subprocess
import sys
import time
from statistics import fmean, pstdev

import pytest
import torch
from conftest import to_do, weights
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from preftune import Bench, run_all, run_stage
from preftune.config import Config, Labeler
from preftune.data.files import replacing
from preftune.errors import PreftuneError
from preftune.labels.functions import load_function
from preftune.lm.contest import Contest
from preftune.reward.normalising import reference_samples
from preftune.run.plan import Plan

PREFTUNE = [sys.executable, "-m", "preftune"]


def hear_ctrl_c():
    """Tests that a shell started in the background ignore it, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_a_whole_run_learns_a_taste_and_leaves_standard_files(make_run, tmp_path):
    (tmp_path / "taste.py").write_text("def spaces(prompt, reply):\n    return reply.count(' ')\n")
    function = f"{tmp_path}/taste:spaces"
    run = make_run(
        labeler__function=function, labels__total=400, ppo__episodes=1920, eval__prompts=200, ppo__lr=3e-3
    )
    result = run_all(run)
    assert result.model_dump(mode="json", exclude_none=True) == json.loads(
        (run.folder / "eval.json").read_text()
    )
    assert result.win_rate_ci[0] > 0.5
    assert result.kl > 0
    assert result.judge == "taste:spaces"
    assert not run.store.asked_prompts().keys() & set(run.prompts.held_out)
    assert not set(run.prompts.train) & set(run.prompts.held_out)
    assert run.store.rows("SELECT DISTINCT labeler_kind FROM answers") == [("function",)]
    assert "model-labelled" in (run.folder / "report.html").read_text()

    model = AutoModelForCausalLM.from_pretrained(run.folder / "policy")
    inputs = AutoTokenizer.from_pretrained(run.folder / "policy")("The door", return_tensors="pt")
    torch.manual_seed(0)
    assert model.generate(**inputs).shape[1] == inputs["input_ids"].shape[1] + 8
    bench = Bench(run, seed=0)
    best = bench.generate(["The door"], best_of=16)
    (scores,) = bench.scores(["The door"], Bench(run, seed=0).replies(bench.policy, ["The door"], 16))
    assert bench.scores(["The door"], [best])[0][0] == pytest.approx(max(scores), abs=1e-4)
    card = (run.folder / "policy" / "README.md").read_text()
    assert "400 picks model-labelled by the function taste:spaces" in card
    assert f"wins {result.win_rate:.0%}" in card
    assert str(tmp_path) not in card


@pytest.mark.parametrize("kind", ["head", "full"])
def test_the_saved_reward_is_normalised_on_samples_of_the_untuned_model(make_run, kind):
    run = make_run(reward__kind=kind)
    run_stage(run, "label")
    run_stage(run, "reward")
    samples = reference_samples(Bench(run).reference, run.prompts.train, 64, 0)
    scores = [score for group in Bench(run).scores(*samples) for score in group]
    assert (fmean(scores), pstdev(scores)) == pytest.approx((0, 1), abs=1e-3)


def test_only_stages_whose_inputs_changed_run_again(make_run):
    run_all(run := make_run())
    times = {path: path.stat().st_mtime_ns for path in run.folder.glob("*/*")}
    run_all(run)
    assert times == {path: path.stat().st_mtime_ns for path in times}
    assert to_do(make_run(ppo__checkpoint_seconds=1, sampling__batch=16)) == []
    assert to_do(make_run(eval__prompts=4)) == ["eval"]
    assert to_do(make_run(ppo__lr=0.01)) == ["ppo", "eval"]
    assert to_do(make_run(reward__depth=1.0)) == ["reward", "ppo", "eval"]
    first_picks = Plan(run).picks
    run_all(more := make_run(labels__total=24))
    assert Plan(more).picks[:16] == first_picks
    assert more.status().labels == 24


def test_a_function_can_be_the_reward_with_no_labels(make_run):
    run = make_run(reward__kind="function", reward__function="preftune.labels.criteria:variety")
    run_all(run)
    assert run.status().labels == 0
    assert to_do(run) == []


def test_three_prompts_train_and_none_is_an_error(make_run, tmp_path):
    (tmp_path / "few.txt").write_text("One day\nLater\nAt last\n")
    assert run_all(make_run(prompts__source=str(tmp_path / "few.txt"))).prompts == 1
    (tmp_path / "none.txt").write_text("\n \n")
    with pytest.raises(PreftuneError, match="has no prompts"):
        run_all(make_run("other", prompts__source=str(tmp_path / "none.txt")))


def test_the_win_rate_by_hand():
    tuned, untuned = [["a b", "a"], ["a b c"] * 2], [["a", "a b c"], ["a"] * 2]
    judge = load_function("preftune.labels.criteria:variety")
    contest = Contest(Config(labeler=Labeler(kind="function", function="a:b")), ["p", "q"], None, None)
    assert contest.judged_by(judge, tuned, untuned).win_rate == (1.5 / 4 + 1) / 2


def test_killed_and_interrupted_runs_end_as_an_uninterrupted_one_does(make_run):
    settings = {"labels__total": 640, "ppo__episodes": 960, "ppo__checkpoint_seconds": 0}
    whole, broken = make_run("whole", **settings), make_run("broken", **settings)
    command, metrics = [*PREFTUNE, "run", "smoke", "--dir", broken.folder], broken.folder / "metrics.jsonl"
    for stop, is_due in [
        (signal.SIGKILL, lambda: broken.store.value("SELECT count(*) FROM questions")),
        (signal.SIGKILL, lambda: metrics.exists() and metrics.read_text().count("\n") >= 3),
        (signal.SIGINT, lambda: metrics.read_text().count("\n") >= 12),
    ]:
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as process:
            while process.poll() is None and not is_due():
                time.sleep(0.005)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate()[1]
            assert process.returncode != 0
    assert "Resuming PPO" in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    run_all(whole)
    assert Plan(broken).picks == Plan(whole).picks
    assert metrics.read_text() == (whole.folder / "metrics.jsonl").read_text()
    assert_close(weights(whole), weights(broken), rtol=0, atol=0)


def test_a_save_that_is_cut_off_leaves_the_old_file_whole(tmp_path):
    (path := tmp_path / "checkpoint.pt").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert path.read_text() == "old"


def test_a_second_trainer_is_refused(make_run):
    run = make_run()
    with run.locked():
        second = subprocess.run(
            [*PREFTUNE, "run", "smoke", "--dir", run.folder], capture_output=True, text=True
        )
    assert second.returncode == 1
    assert "already working" in second.stderr


def test_a_halted_run_trains_no_further_until_it_is_let_go(make_run):
    run = make_run()
    run.store.halt("a", "wrong sign")
    with pytest.raises(PreftuneError, match=r"halted by a \(wrong sign\)"):
        run_all(run)
    run.store.unhalt()
    run_all(run)
    assert to_do(run) == []
