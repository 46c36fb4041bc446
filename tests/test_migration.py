"""Runs, stores and exports of format 1. data/format-1.tar.gz holds them, and the script that made them."""

import json
import os
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from conftest import metrics, to_do

from preftune import Bench, PreftuneError, Run, import_picks, restore, run_all
from preftune.labels.store import PEOPLE, SCHEMA_VERSION, Store
from preftune.run import folder as run_folder
from preftune.run.plan import Plan

DATA = Path(__file__).parent / "data"
ANSWERS = """SELECT answers.id, prompt, candidates, labeler, labeler_kind, outcome, best,
    answered_at, undone_at FROM answers JOIN questions ON questions.id = question ORDER BY 1"""


@pytest.fixture
def project(tmp_path):
    """It has moved since it was made, and its prompt file has a new time."""
    with tarfile.open(DATA / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path)
    os.utime(tmp_path / "project" / "prompts.txt")
    return tmp_path / "project"


def answers(folder):
    with closing(sqlite3.connect(folder / "labels.sqlite")) as database:
        return database.execute(ANSWERS).fetchall()


@pytest.mark.parametrize(("name", "rounds"), [("finished", 1), ("rounds", 2), ("people", 1)])
def test_a_finished_run_stays_finished_and_whole_and_can_go_on(project, people, name, rounds):
    folder = project / name
    stored, result = answers(folder), json.loads((folder / "eval.json").read_text())
    model, history = (
        (folder / "policy/model.safetensors").read_bytes(),
        (folder / "metrics.jsonl").read_text(),
    )
    status = (run := Run(folder)).status()
    assert (status.phase.name, status.labels, status.rounds_done, status.version) == (
        "finished",
        16,
        rounds,
        1,
    )
    assert answers(folder) == stored
    assert run_all(run).model_dump(mode="json", include=result.keys()) == result
    assert status.eval.best_of_four == (name == "people")

    picks = Plan(run).picks
    run_all(run := Run.create(folder / "config.toml", folder, {"ppo.episodes": 96}))
    assert metrics(run).startswith(history)
    assert (metrics(run).count("\n"), Plan(run).picks) == (6, picks)
    restore(run, 1)
    assert ((folder / "policy/model.safetensors").read_bytes(), to_do(run)) == (model, [])
    assert not (folder / "set-aside").exists()


def test_it_scores_the_same(project):
    (scores,) = Bench(Run(project / "finished")).scores(["The door"], [[" opened.", " a a a"]])
    assert [scores] == [pytest.approx(json.loads((project / "scores.json").read_text())[0], abs=1e-4)]


def test_an_old_name_in_the_users_own_config_gets_the_new_one(project):
    with pytest.raises(PreftuneError, match=r"now called 'preftune\.labels\.criteria:variety'"):
        Run.create(task := project / "task.toml", project / "rounds")
    task.write_text(task.read_text().replace("pipeline.", "preftune."))
    run = Run.create(task, project / "rounds")
    assert (run.config.lora.rank, to_do(run)) == (2, [])


def test_a_stopped_run_resumes_where_it_was(project):
    run_all(run := Run(project / "stopped"))
    ours, whole = (text.splitlines() for text in (metrics(run), metrics(Run(project / "finished"))))
    assert ours[:2] == whole[:2]
    redefined = {"complete": 0, "words": 0}  # format 1 counted cut-off replies and punctuation
    assert json.loads(ours[3]) | redefined == pytest.approx(json.loads(whole[3]) | redefined, abs=1e-3)
    assert len(answers(run.folder)) == 16


def test_what_was_out_of_date_still_is_and_its_model_is_kept(project):
    run = Run(project / "changed")
    assert to_do(run) == ["ppo", "eval"]
    run_all(run)
    assert len(run.versions()) == 2
    with (project / "prompts.txt").open("a") as file:
        file.write("\nOne more")
    assert "prompts" in Run(project / "finished").status().reasons


def test_an_upgrade_that_is_cut_off_can_be_repeated(project, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(run_folder.RunFolder, "commit")
        Run(project / "finished")
    assert to_do(Run(project / "finished")) == []


def test_the_old_csv_reads_as_the_old_store_does(project, make_run):
    import_picks(run := make_run(), project / "people.csv")
    assert [pick[:3] for pick in Plan(run).picks] == [
        pick[:3] for pick in Plan(Run(project / "people")).picks
    ]
    assert not import_picks(Run(project / "people"), project / "people.csv").labels


def test_the_old_picks_belong_to_the_old_instruction(project):
    run = Run.create(project / "people/config.toml", project / "people", {"labeler.instruction": "Another"})
    assert run.status().other_instructions == 14


def test_a_version_1_store_opens_whole_and_a_newer_one_is_refused(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "labels.sqlite")) as database:
        database.executescript((DATA / "labels-v1.sql").read_text("utf-8"))
    store, fresh = Store(path), Store(tmp_path / "fresh.sqlite")
    assert [(pick.prompt, pick.candidates[pick.best]) for pick in store.picks(PEOPLE)] == [("p0", " é c")]
    assert store.value("SELECT count(*) FROM answers") == 4
    columns = (
        "SELECT m.name, c.name FROM sqlite_schema AS m LEFT JOIN pragma_table_info(m.name) AS c ORDER BY 1, 2"
    )
    assert store.rows(columns) == fresh.rows(columns)
    store.rows(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    with pytest.raises(PreftuneError, match="newer preftune"):
        Store(path)
