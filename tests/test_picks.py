"""Which picks count: instructions, corrections, and what an export says of the rest."""

import json
from statistics import fmean

import pytest
from conftest import to_do

from preftune import Columns, PreftuneError, export_picks, import_picks, run_all, run_stage
from preftune.labels.store import IMPORTED
from preftune.run.plan import Plan

HUMAN = {"labeler__kind": "human", "eval__comparisons": 4}


def table(path, *winners):
    rows = (f"p{number},a,b,{winner}\n" for number, winner in enumerate(winners))
    path.write_text("prompt,candidate_0,candidate_1,best\n" + "".join(rows))
    return path


def winners(run):
    return "".join(pick.candidates[pick.best] for pick in sorted(run.store.picks(IMPORTED)))


def test_picks_under_another_instruction_are_left_out_until_they_are_asked_for(make_run, people, preftune):
    run_all(make_run(**HUMAN, labeler__instruction="Pick the funniest."))
    assert to_do(make_run(**HUMAN, labeler__instruction="pick the  funniest.")) == []
    run = make_run(**HUMAN, labeler__instruction="Pick the saddest.")
    assert run.status().labels == 0
    assert (
        "16 stored picks were made under another instruction, and are left out"
        in preftune("status", run.folder)[1]
    )
    assert to_do(make_run(**HUMAN, labels__mix_instructions=True)) == []
    run_all(make_run(**HUMAN, labels__mix_instructions=False))
    assert run.store.rows("SELECT instruction, count(*) FROM usable GROUP BY 1") == [
        ("Pick the funniest.", 20),
        ("Pick the saddest.", 20),
    ]
    assert [(version.labels, version.tuning.episodes) for version in run.versions()] == [(16, 64)] * 2


def test_people_and_a_model_with_one_taste_measure_the_same_win_rate(make_run, people):
    def spaces(prompt, reply):
        return reply.count(" ") + sum(map(ord, reply)) % 1000 / 1000

    settings = {"reward__function": spaces, "ppo__episodes": 640, "ppo__lr": 0.008, "eval__prompts": 250}
    by_model = run_all(make_run(**settings, labeler__function=spaces, eval__samples=4))
    people.choose = lambda question: max((0, 1), key=lambda index: spaces("", question.candidates[index]))
    by_people = run_all(run := make_run(**settings, labeler__kind="human", eval__comparisons=500))
    assert len(run.versions()) == 1
    assert by_people.win_rate == fmean(pick.best for pick in Plan(run).comparisons)
    assert 0.6 < by_model.win_rate == pytest.approx(by_people.win_rate, abs=0.05)


def test_a_corrected_file_replaces_its_answers(make_run, tmp_path, preftune):
    import_picks(run := make_run(), table(tmp_path / "picks.csv", *"aab"))
    assert (
        "1 of those kept replace" in preftune("import", run.folder, table(tmp_path / "picks.csv", *"abba"))[1]
    )
    assert winners(run) == "abba"
    with pytest.raises(PreftuneError, match=r"row 2 gives another answer.*--replace.*--labeler"):
        import_picks(run, table(tmp_path / "other.csv", *"bbbab"))
    assert winners(run) == "abba"
    assert import_picks(run, tmp_path / "other.csv", replace=True).corrected == 1
    assert import_picks(run, table(tmp_path / "first.csv", *"aab"), replace=True).corrected == 2
    assert winners(run) == "aabab"
    assert run.store.value("SELECT count(*) FROM answers") == 9


def test_named_labelers_keep_their_own_answers_and_correct_only_those(make_run, tmp_path):
    run = make_run()
    for name, answers in ("x", "aa"), ("y", "ba"), ("x", "ab"):
        import_picks(run, table(tmp_path / f"{answers}.csv", *answers), Columns(labeler=name))
    assert run.store.rows("SELECT labeler, best FROM usable ORDER BY id") == [
        ("x", 0),
        ("y", 1),
        ("y", 0),
        ("x", 1),
    ]


def test_an_export_says_what_it_leaves_out(make_run, preftune, tmp_path):
    run_stage(make_run(), "label")
    run_stage(run := make_run(seed=1, labels__total=10), "label")
    assert "16 more answers are stored" in preftune("export", run.folder, path := tmp_path / "picks.jsonl")[2]
    assert "Warning" not in preftune("export", run.folder, path, "--all")[2]
    assert len(list(map(json.loads, path.read_text().split("\n")[:-1]))) == 26


def test_an_export_overwrites_only_an_export(make_run, tmp_path):
    run_all(run := make_run())
    (tmp_path / "link.jsonl").symlink_to(run.folder / "metrics.jsonl")
    for path in run.folder / "metrics.jsonl", tmp_path / "link.jsonl", run.folder / "policy" / "a.csv":
        with pytest.raises(PreftuneError, match="run's own files"):
            export_picks(run, path, force=True)
    (mine := tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(PreftuneError, match="--force"):
        export_picks(run, mine)
    assert mine.read_text() == "mine"
    assert export_picks(run, mine, force=True).rows == export_picks(run, run.folder / "picks.csv").rows == 16
