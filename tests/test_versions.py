"""Versions, restoring and finishing, and files that are not the run's."""

import json
import shutil

import pytest
from conftest import metrics, stop_at, to_do, weights
from tiny_models import save_tiny_model
from torch.testing import assert_close

from preftune import Bench, PreftuneError, finish, restore, run_all
from preftune.tuning.tuner import Tuner

RESULTS = ("policy", "adapter", "reward", "warm", "eval.json", "report.html", "metrics.jsonl", "config.toml")


def contents(run):
    files = (path for name in RESULTS for path in [run.folder / name, *(run.folder / name).rglob("*")])
    return {path: path.read_bytes() for path in files if path.is_file()}


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", ["whole trunk", "lora", "warm start"])
def test_a_restored_version_is_the_same_to_the_byte_whatever_has_changed_since(make_run, tmp_path, kind):
    model = save_tiny_model(tmp_path / "model")
    settings = {"lora": {"lora__rank": 2}, "whole trunk": {}}.get(kind, {"warm_start__epochs": 1})
    rows = [{"prompt": f"Day {n}", "reply": "It rained."} for n in range(40)]
    first = run_all(
        run := make_run(model=model, prompts__source=rows, prompts__reference="reply", **settings)
    )
    before = contents(run)
    run_all(make_run(model=model, seed=1, lora__rank=0, reward__depth=0.5))
    assert (
        contents(run)[run.folder / "policy/model.safetensors"]
        != before[run.folder / "policy/model.safetensors"]
    )
    shutil.rmtree(model)
    assert restore(run, 1).eval.win_rate == first.win_rate
    assert contents(run) == before
    assert to_do(run) == []
    assert [version.is_current for version in run.versions()] == [True, False]
    assert not (run.folder / "set-aside").exists()


def test_settings_that_come_back_take_up_their_version_without_tuning(make_run, monkeypatch):
    first = run_all(run := make_run())
    before = weights(run)
    run_all(make_run(ppo__lr=0.01))
    monkeypatch.delattr(Tuner, "iterate")
    assert run_all(make_run()) == first
    assert_close(weights(run), before, rtol=0, atol=0)


def test_tuning_goes_on_from_a_restored_version_or_without_a_checkpoint(make_run):
    run_all(run := make_run())
    first = metrics(run)
    run_all(make_run(ppo__episodes=128))
    exact = metrics(run).splitlines()
    restore(run, 1)
    (run.folder / "checkpoint.pt").unlink()
    run_all(make_run(ppo__episodes=96))
    assert metrics(run).startswith(first)
    third, expected = json.loads(metrics(run).splitlines()[2]), json.loads(exact[2])
    assert (third["kl"], third["beta"]) == (expected["kl"], expected["beta"])
    assert [version.tuning.episodes for version in run.versions()] == [64, 128, 96]


@pytest.mark.parametrize(("rank", "share"), [(0, 0.45), (2, 0.15)])
def test_a_further_version_takes_only_what_was_trained_and_can_be_pruned(make_run, preftune, rank, share):
    for lr in (1e-3, 2e-3, 3e-3):
        run_all(run := make_run(ppo__lr=lr, lora__lr=lr, lora__rank=rank))
    report, versions = (run.folder / "report.html").stat().st_size, run.versions()
    assert versions[0].size - report < share * size(run.folder / "policy")
    listed = preftune("versions", run.folder)[1]
    assert "* 3" in listed
    assert "ppo.lr: 0.001 -> 0.002" in listed
    assert "restore another first" in preftune("prune", run.folder, 1, 3)[2]
    assert run.prune([1]) == versions[0].size
    assert "no version 1: it has 2, 3" in preftune("restore", run.folder, 1)[2]
    assert preftune("restore", run.folder, 2)[0] == preftune("prune", run.folder, "--keep", 0)[0] == 0
    run_all(make_run(ppo__lr=4e-3, lora__lr=4e-3, lora__rank=rank))
    assert [version["number"] for version in json.loads(preftune("versions", run.folder, "--json")[1])] == [
        2,
        4,
    ]


@pytest.mark.parametrize("rounds", [1, 2])
def test_finish_exports_the_last_checkpoint_and_ends_the_tuning(make_run, preftune, rounds):
    settings = {"ppo__episodes": 192, "ppo__checkpoint_seconds": 0, "labels__rounds": rounds}
    run = make_run(**settings)
    assert "no checkpoint to end at" in preftune("finish", run.folder)[2]
    stop_at(run, 2)
    assert run.status().phase.name == "training"
    assert finish(run).tuning.episodes == 64
    assert (to_do(run), run.status().phase.name) == (["eval"], "comparing")
    assert run_all(make_run(**settings)).kl != 0
    assert (metrics(run).count("\n"), run.status().phase.name) == (2, "finished")
    run_all(make_run(**settings | {"ppo__episodes": 224}))
    assert run.versions()[-1].tuning.episodes == 224


def test_an_unfinished_tuning_survives_a_change_of_settings_and_goes_on_when_they_return(make_run):
    settings = {"ppo__episodes": 128, "ppo__checkpoint_seconds": 0}
    stop_at(run := make_run(**settings), 2)
    with pytest.raises(PreftuneError, match=r"ppo\.beta: 0\.15 -> 0\.3"):
        finish(make_run(**settings, ppo__beta=0.3))
    before = metrics(run)
    run_all(run)
    run_all(make_run(**settings, ppo__beta=0.15))
    assert metrics(run).startswith(before)
    assert [version.tuning.episodes for version in run.versions()] == [64, 128, 128]


def test_a_users_files_and_edits_are_never_overwritten(make_run):
    run = make_run()
    (run.folder / "report.html").write_text("my own")
    run_all(run)
    (run.folder / "policy" / "model.gguf").write_text("converted")
    (run.folder / "policy" / "README.md").write_text("my card")
    assert to_do(run) == []
    run_all(make_run(ppo__lr=0.01))
    assert (run.folder / "policy" / "model.gguf").read_text() == "converted"
    aside = {path.name: path.read_text() for path in (run.folder / "set-aside").rglob("*.*")}
    assert aside == {"report.html": "my own", "README.md": "my card"}


def test_the_model_is_kept_even_if_the_versions_were_deleted(make_run):
    run_all(run := make_run())
    reply = Bench(run, 0).generate(["A"])
    shutil.rmtree(run.folder / "versions")
    run_all(make_run(ppo__lr=0.05))
    restore(run, 1)
    assert Bench(run, 0).generate(["A"]) == reply
