"""Broken disks, files and judges: a clear error or a repair, and never a false "done"."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from conftest import metrics, stop_at, to_do, weights
from torch.testing import assert_close

from preftune import PreftuneError, Run, export_picks, run_all, run_stage
from preftune.run import folder as run_folder
from preftune.tuning.tuner import Tuner

resource = pytest.importorskip("resource")


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@contextmanager
def room_for(size):
    """Writing a larger file fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("change", "size"),
    [
        ({"seed": 1}, 1000),
        ({"reward__depth": 0.5}, 150_000),
        ({"ppo__lr": 0.01}, 150_000),
        ({"ppo__lr": 0.01}, 300_000),
    ],
    ids=["store", "reward", "policy", "checkpoint"],
)
def test_a_full_disk_loses_nothing(make_run, change, size):
    run_all(run := make_run())
    before, run = weights(run), make_run(**change)
    with room_for(size), pytest.raises(PreftuneError, match=r"cannot use .*(File too large|disk I/O)"):
        run_all(run)
    assert_close(weights(run), before, rtol=0, atol=0)
    assert run.status().phase.name == "failed"
    run_all(run)
    assert (run.status().phase.name, len(run.versions())) == ("finished", 2)


def test_picks_can_be_exported_from_a_full_disk(make_run, monkeypatch, tmp_path):
    run_stage(run := make_run(), "label")
    run.store.close()
    with monkeypatch.context() as patch, room_for(20_000):
        patch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0, total=10**9))
        run = Run(run.folder)
        assert export_picks(run, tmp_path / "picks.jsonl").rows == 16
    run.store.halt("a", "there is room again")
    assert run.status().phase.name == "halted"


@pytest.mark.parametrize("moves", [0, 3])
def test_a_kill_while_results_move_in_leaves_them_whole(make_run, monkeypatch, moves):
    run_all(make_run())
    run_all(whole := make_run("whole", ppo__lr=0.01))
    run, move, moved = make_run(ppo__lr=0.01), run_folder._move, []

    def die(source, target):
        if len(moved) == moves:
            raise KeyboardInterrupt
        moved.append(move(source, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_folder, "_move", die)
        run_all(run)
    assert to_do(Run(run.folder)) == ["eval"]
    assert_close(weights(run), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_truncated_policy_is_named_and_made_again_without_tuning(make_run, preftune, monkeypatch, file):
    run_all(run := make_run())
    before = (run.folder / "policy" / file).read_bytes()
    truncate(run.folder / "policy" / file)
    assert run.status().reasons["ppo"] == f"policy/{file} is damaged or gone"
    assert run.status().phase.name != "finished"
    code, _, error = preftune("generate", run.folder, "A")
    assert code == 1
    assert f"{file} is damaged" in error
    monkeypatch.delattr(Tuner, "iterate")
    run_all(run)
    assert (run.folder / "policy" / file).read_bytes() == before


@pytest.mark.parametrize("file", ["reward/head.safetensors", "prompts.json", "eval.json", "phase.json"])
def test_another_truncated_result_is_made_again_and_the_model_stays(make_run, file):
    first = run_all(run := make_run())
    truncate(run.folder / file)
    assert run_all(run) == first
    assert (to_do(run), len(run.versions())) == ([], 1)


def test_a_truncated_checkpoint_is_named_and_not_used(make_run, capsys):
    run_all(whole := make_run("whole"))
    stop_at(run := make_run(ppo__checkpoint_seconds=0), 1)
    truncate(run.folder / "checkpoint.pt")
    run_all(run)
    assert "checkpoint.pt is damaged" in capsys.readouterr().err
    assert metrics(run) == metrics(whole)


def test_a_lost_state_is_rebuilt_and_a_damaged_one_is_named(make_run, preftune):
    run_all(make_run())
    run_all(run := make_run(ppo__episodes=96))
    truncate(run.folder / "state.json")
    assert "state.json is damaged" in preftune("status", run.folder)[2]
    (run.folder / "state.json").unlink()
    assert preftune("run", "smoke", "--dir", run.folder)[0] == 0
    assert [(version.tuning.episodes, version.is_current) for version in run.versions()] == [
        (64, False),
        (96, True),
    ]


def test_an_emptied_store_is_no_finished_run(make_run, people):
    run_all(run := make_run(labeler__kind="human", eval__comparisons=2))
    run.store.close()
    os.truncate(run.store.path, 0)
    assert "16 of the 16 picks that it learned from are gone" in run.status().reasons["ppo"]
    assert run.status().phase.name == "collecting"
    with pytest.raises(PreftuneError, match="no labels yet"):
        run_stage(run, "reward")


def test_a_read_only_run_can_be_read_and_says_why_it_cannot_train(make_run, tmp_path):
    run_all(make_run())
    (run := make_run(ppo__lr=0.01)).store.close()
    as_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []
    if as_user and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere")

    def preftune(*arguments):
        command = [*as_user, sys.executable, "-m", "preftune", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    subprocess.run(["chmod", "-R", "a-w", run.folder], check=True)
    try:
        assert "Labels: 16 of 16" in preftune("status", run.folder).stdout
        assert "Wrote 16 picks" in preftune("export", run.folder, tmp_path / "picks.csv").stderr
        refused = preftune("run", "smoke", "--dir", run.folder)
    finally:
        subprocess.run(["chmod", "-R", "u+w", run.folder], check=True)
    assert refused.returncode == 1
    assert refused.stderr.startswith(f"Error: cannot use {run.folder}: [Errno 13] Permission denied")


def test_identical_candidates_are_refused_before_anyone_labels(make_run):
    with pytest.raises(PreftuneError, match=r"identical.*raise sampling\.temperature"):
        run_all(run := make_run(sampling__temperature=1e-6))
    assert run.store.value("SELECT count(*) FROM questions") == 0


@pytest.mark.parametrize("code", ["import sys\ndef judge(p, r): sys.exit(0)", "import sys\nsys.exit(0)"])
def test_a_judge_that_exits_is_an_error_and_the_phase_says_so(make_run, preftune, tmp_path, code):
    (tmp_path / "quits.py").write_text(code)
    run = make_run(labeler__function=f"{tmp_path}/quits:judge")
    status, _, error = preftune("run", "smoke", "--dir", run.folder)
    assert (status, run.status().phase.name) == (1, "failed")
    assert "SystemExit" in error
    assert "Phase: failed (" in preftune("status", run.folder)[1]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"prompts__source": ["One", "Two"]}, "add prompts"),
        ({"labels__total": 2, "labels__overlap_share": 1}, "raise labels.total"),
        ({"labels__total": 2, "labels__rounds": 8, "ppo__episodes": 256}, "raise labels.total"),
    ],
)
@pytest.mark.parametrize("command", ["label", "run"])
def test_too_few_prompts_or_picks_fail_before_the_app_opens(make_run, preftune, settings, remedy, command):
    run = make_run(labeler__kind="human", **settings)
    code, _, error = preftune(*(["run", "smoke", "--dir"] if command == "run" else [command]), run.folder)
    assert code == 1
    assert remedy in error
    assert "http" not in error
