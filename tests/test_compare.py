import json
import shutil

import pytest

from preftune import PreftuneError, compare, import_picks, run_all


@pytest.mark.parametrize("rank", [0, 4])
def test_an_earlier_version_is_judged_as_a_copy_of_its_folder_is(make_run, teachable, tmp_path, rank):
    task = {"model": teachable, "lora__rank": rank, "ppo__episodes": 32, "eval__prompts": 16}
    task |= {"prompts__source": [f"Day {n}" for n in range(80)]}
    task |= {"labeler__function": lambda prompt, reply: reply.count("door"), "reward__kind": "function"}
    task |= {
        "reward__function": "preftune.labels.criteria:variety",
        "warm_start__lr": 0.01,
        "lora__warm_lr": 0.02,
    }
    run = make_run(**task, warm_start__epochs=20)
    (tmp_path / "good.csv").write_text("prompt,reply\n" + "".join(f"Day {n},the door\n" for n in range(24)))
    import_picks(run, tmp_path / "good.csv")
    run_all(run)
    copy = shutil.copytree(run.folder / "policy", tmp_path / "first")
    run_all(run := make_run(**task, warm_start__epochs=0))
    before, result = run.state, compare(run, 1, "untuned")
    assert result.win_rate_ci[0] > 0.5
    assert compare(run, copy, 2).win_rate_ci[0] > 0.5
    assert compare(run, "untuned", "1").win_rate == pytest.approx(1 - result.win_rate)
    assert run.state == before
    assert not list(run.folder.glob(".preftune-*"))


def test_people_compare_blind_and_are_not_asked_again(make_run, people, preftune):
    run_all(run := make_run(labeler__kind="human", eval__comparisons=6))
    shown = []
    people.choose = lambda question: shown.append(question) or 0
    first, second = (
        json.loads(preftune("compare", run.folder, *names, "--json")[1])
        for names in ((1, "untuned"), ("untuned", 1))
    )
    assert len(shown) == first["judged"] == 6
    assert {first["win_rate"], second["win_rate"]} == {0, 1}
    assert "in 6 comparisons by people" in preftune("compare", run.folder, 1, "untuned")[1]
    assert run.status().next is None


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("untuned", "nowhere"), "neither a version"),
        ((7, "untuned"), "no version 7"),
        (("untuned",) * 2, "the same"),
    ],
)
def test_a_name_that_is_no_other_model_is_refused(make_run, names, cause):
    with pytest.raises(PreftuneError, match=cause):
        compare(make_run(), *names)
