import json
import subprocess
import sys
from pathlib import Path

import pytest

from preftune import Bench, RewardModel, Run
from preftune.compute.device import choose_placement
from preftune.console import printable
from preftune.run import recipes


@pytest.mark.parametrize("name", recipes.recipe_names())
def test_every_recipe_loads_and_has_the_common_keys(name, tmp_path):
    Run.create(name, tmp_path)
    common = "seed model prompts.source labeler.kind labels.total labels.rounds ppo.episodes eval.prompts"
    assert set(common.split()) <= set(recipes.read_config(name)[1])


def test_every_key_is_in_the_reference():
    reference = (Path(__file__).parent.parent / "docs" / "config.md").read_text()
    assert [key for key in recipes.DEFAULTS if f"`{key}`" not in reference] == []


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("ppo.epsiodes=5", "did you mean 'ppo.episodes'"),
        ("ppo.episodes=0", "ppo.episodes"),
        ("ppo.lr=nan", "ppo.lr"),
        ("ppo.batch=6", "multiple of"),
        ("ppo.trackers=['nope']", "not installed"),
        ("labeler.kind=robot", "'human'"),
        ("labeler.function=no_such_module:f", "no_such_module"),
        ("prompts.source=/no/such.txt", "does not exist"),
        ("model=/no/such/model", "cannot load the model"),
        ("reward.encoder=/no/such/model", "reward.encoder, which may be left empty"),
        ("sampling.max_tokens=2000", "no room"),
        ("prompts.source=~no-such-user/a.txt", "not a usable path"),
        (
            "labeler.function=pipeline.labels.criteria:variety",
            "now called 'preftune.labels.criteria:variety'",
        ),
        ("labels.total=1", "raise labels.total"),
        ("seed", "key=value"),
    ],
)
def test_a_bad_setting_gets_one_line_before_any_sampling(preftune, make_run, setting, cause):
    run = make_run()
    code, _, errors = preftune("run", "smoke", "--dir", run.folder, "--set", setting)
    assert code == 1
    assert errors.splitlines()[-1].startswith("Error: ")
    assert cause in errors.splitlines()[-1]
    assert run.store.value("SELECT count(*) FROM questions") == 0


def test_the_stages_one_by_one(preftune, make_run, tmp_path):
    folder = make_run().folder
    assert "preftune reward" in preftune("ppo", folder)[2]
    for stage in ("sample", "label", "reward", "ppo", "eval"):
        assert json.loads(preftune("status", folder, "--json")[1])["next"] == f"preftune {stage} {folder}"
        assert preftune(stage, folder)[0] == 0
    assert "All done" in preftune("run", "smoke", "--dir", folder)[2]
    preftune("export", folder, tmp_path / "picks.jsonl")
    rows = list(map(json.loads, (tmp_path / "picks.jsonl").read_text().split("\n")[:-1]))
    assert len(rows) == json.loads(preftune("status", folder, "--json")[1])["labels"] == 16
    for row in rows:
        variety = [len(set(text.lower().split())) for text in row["candidates"]]
        assert variety[row["best"]] == max(variety)
    replies = [preftune("generate", folder, "A", "--seed", seed)[:2] for seed in (1, 1, 2)]
    assert replies[0] == replies[1] == (0, printable(Bench(Run(folder), seed=1).generate(["A"])[0]) + "\n")
    assert replies[2] != replies[0]
    scores = [float(preftune("score", folder, "A", reply)[1]) for reply in (" b", " c d")]
    assert scores == pytest.approx(
        RewardModel.load(folder / "reward", choose_placement("cpu", "fp32"))(["A"] * 2, [" b", " c d"]),
        abs=1e-4,
    )
    assert abs(scores[0] - scores[1]) > 0.1


def test_a_folder_with_someones_files_is_not_overwritten(preftune, tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    assert preftune("init", "smoke", "--dir", tmp_path)[0] == 1
    assert (tmp_path / "config.toml").read_text() == "mine"


def test_status_imports_no_heavy_library(make_run):
    command = [sys.executable, "-X", "importtime", "-m", "preftune", "status", make_run().folder]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stderr.splitlines()
    assert not {"torch", "transformers", "gradio", "numpy"} & {line.split("|")[-1].strip() for line in lines}


def test_generate_and_score_take_files(preftune, make_run, tmp_path):
    folder = make_run().folder
    preftune("run", "smoke", "--dir", folder)
    (tmp_path / "prompts.txt").write_text("The door\n\nA cat\n")
    (tmp_path / "replies.jsonl").write_text(
        preftune("generate", folder, "--file", tmp_path / "prompts.txt")[1]
    )
    rows = list(
        map(json.loads, preftune("score", folder, "--file", tmp_path / "replies.jsonl")[1].splitlines())
    )
    assert [row["prompt"] for row in rows] == ["The door", "A cat"]
    alone = preftune("score", folder, "--", "A cat", rows[1]["reply"])[1]
    assert rows[1]["score"] == pytest.approx(float(alone), abs=1e-3)


def test_an_instruction_is_never_taken_for_a_path(make_run):
    assert make_run(labeler__instruction="~ish is fine").config.labeler.instruction == "~ish is fine"
