"""What makes a result out of date, and what does not."""

import os
import shutil

import pytest
from conftest import metrics, stop_at, to_do, weights
from tiny_models import save_tiny_model
from torch.testing import assert_close

from preftune import PreftuneError, Run, import_picks, run_all, run_stage
from preftune.config import flatten
from preftune.labels.function_files import function_digest
from preftune.labels.functions import load_function
from preftune.run.needs import BUDGETS, LABELER_KEYS, NEEDS, OPERATIONAL
from preftune.run.plan import Plan
from preftune.run.recipes import DEFAULTS, build_config
from preftune.run.status import pending

ALL = "prompts sample label reward ppo eval"
# For every key: another value, and the stages that it puts out of date in a finished run of `make_run`.
CHANGES = {
    ALL: {"model": "another/model", "sampling.max_tokens": 9, "sampling.template": False}
    | {
        "prompts.source": "everyday-questions",
        "prompts.column": "x",
        "prompts.reference": "x",
        "prompts.limit": 99,
    }
    | {"prompts.mode": "passages", "prompts.max_tokens": 99, "prompts.keep": "start", "prompts.prefix": "x"}
    | {"prompts.suffix": "x", "prompts.system": "x", "eval.prompts": 9},
    "warm_start sample label reward ppo eval": {"warm_start.epochs": 1},
    "sample label reward ppo eval": {"seed": 1, "sampling.temperature": 0.5, "sampling.cut_at": "."}
    | {"labels.total": 17},
    "label reward ppo eval": {
        "labeler.kind": "human",
        "labeler.function": "preftune.labels.criteria:plainness",
    },
    "reward ppo eval": {
        "precision": "bf16",
        "labels.rounds": 2,
        "reward.kind": "head",
        "reward.max_tokens": 99,
    }
    | {"reward.norm_samples": 9, "reward.encoder": "", "reward.depth": 0.5, "reward.trunk_from": 9}
    | {"reward.lr": 0.5, "reward.batch": 9, "reward.epochs": 2, "reward.relevance": True},
    "ppo eval": {
        "ppo.episodes": 96,
        "ppo.batch": 16,
        "ppo.samples_per_prompt": 2,
        "ppo.epochs": 2,
        "lora.rank": 2,
    }
    | {"ppo.minibatches": 2, "ppo.critic": "separate", "ppo.adaptive_beta": False, "ppo.kl_control": "paper"}
    | {"ppo.whiten_rewards": True, "ppo.sameness_penalty": 1}
    | {
        f"ppo.{key}": 0.5
        for key in ("lr", "adam_eps", "beta", "kl_target", "kl_limit", "kl_gain", "gamma", "lam")
    }
    | {
        f"ppo.{key}": 0.5
        for key in ("clip", "value_clip", "value_weight", "max_grad_norm", "repetition_penalty")
    },
    "eval": {"eval.samples": 3, "eval.summaries": True, "eval.temperature": 0.5},
    "": {"device": "auto", "sampling.batch": 9, "ppo.checkpoint_seconds": 9, "ppo.trackers": ["x"]}
    | {"app.host": "::1", "app.port": 9, "app.logins": "x", "app.owner": "x", "app.hold_minutes": 9}
    | {"warm_start.after": 9}
    | {"memory.microbatch_tokens": 9, "memory.gradient_checkpointing": True, "memory.gib": 64}
    | {
        "labels.overlap": 3,
        "labels.overlap_share": 0.5,
        "labels.known_answers": "x",
        "labels.known_share": 0.5,
    },
}
# These have no effect in that run. Each is then tried beside the settings that switch it on.
CLASSIFIER = {"kind": "classifier", "classifier": "a/b"}
IDLE = [
    ({"prompts.source": "hub:a/b"}, {"prompts.split": "x", "prompts.subset": "x"}, "prompts"),
    ({"prompts.mode": "passages"}, {"prompts.min_tokens": 9}, "prompts"),
    ({"sampling.cut_at": "."}, {"sampling.cut_after": 2}, "sample"),
    ({"sampling.cut_at": "."}, {"ppo.incomplete_score": -2}, "ppo"),
    (
        {"warm_start.epochs": 1},
        {"warm_start.examples": 9, "warm_start.lr": 0.5, "warm_start.batch": 9, "warm_start.picks": True},
        "sample",
    ),
    (
        flatten({"labeler": CLASSIFIER}),
        flatten({"labeler": {"classifier": "c/d", "label": "x", "with_prompt": False}}),
        "label",
    ),
    (
        flatten({"reward": CLASSIFIER}),
        flatten({"reward": {"classifier": "c/d", "label": "x", "with_prompt": False}}),
        "ppo",
    ),
    ({"reward.kind": "function", "reward.function": "a:b"}, {"reward.function": "a:c"}, "ppo"),
    ({"labels.rounds": 2}, {"labels.initial": 2}, "ppo"),
    ({"lora.rank": 2}, {"lora.alpha": 9, "lora.lr": 0.5}, "ppo"),
    ({"lora.rank": 2, "warm_start.epochs": 1}, {"lora.warm_lr": 0.5}, "sample"),
    ({"labeler.kind": "human"}, {"eval.comparisons": 9}, "eval"),
]
PEOPLES = {"labeler.instruction": "x", "labels.mix_instructions": True}  # test_picks.py has their effect
TASTE = "import helper\n\ndef unused(): pass\n\ndef judge(prompt, reply):\n    return helper.size(reply)\n"
TASK = """model = "model"
precision = "fp32"
prompts = { source = "prompts.txt" }
sampling = { max_tokens = 4 }
labeler = { kind = "function", function = "taste:judge" }
labels = { total = 8 }
reward = { encoder = "", norm_samples = 8 }
ppo = { episodes = 8, batch = 8, lr = 1e-3 }
eval = { prompts = 4 }
"""


def test_every_key_puts_the_right_stages_out_of_date(make_run):
    run_all(run := make_run())
    settings = run.saved.settings

    def plan(changes):
        run.config = build_config(settings | changes)
        return Plan(run)

    for stages, changes in CHANGES.items():
        for key, value in changes.items():
            assert " ".join(pending(plan({key: value}))) == stages, key
    for key, value in PEOPLES.items():
        assert not pending(plan({key: value})), key
    for switch, changes, stage in IDLE:
        for key, value in changes.items():
            assert not pending(plan({key: value})), key
            assert plan(switch | {key: value}).name(stage) != plan(switch).name(stage), key
    tried = [*CHANGES.values(), PEOPLES, *(changes for _, changes, _ in IDLE)]
    assert {key for changes in tried for key in changes} == DEFAULTS.keys()
    assert {key for needs in NEEDS.values() for key in needs.settings} | {
        *LABELER_KEYS
    } == DEFAULTS.keys() - OPERATIONAL - BUDGETS


@pytest.fixture
def project(tmp_path, tiny):
    """A folder with a config, a model, prompts, a judge in two files, and a finished run."""
    shutil.copytree(tiny, (folder := tmp_path / "project") / "model")
    (folder / "task.toml").write_text(TASK)
    (folder / "taste.py").write_text(TASTE)
    (folder / "helper.py").write_text("size = len\n")
    (folder / "prompts.txt").write_text("".join(f"Day {n}\n" for n in range(40)))
    run_all(Run.create(folder / "task.toml", folder / "run", {"ppo.episodes": 16}))
    return folder


def test_a_project_that_is_moved_touched_or_commented_keeps_its_run(project, tmp_path):
    moved = project.rename(tmp_path / "renamed")
    for path in moved.rglob("*"):
        os.utime(path, (1, 1))
    (moved / "taste.py").write_text('"""Mine."""\n# a note\n' + TASTE.replace("pass", "return 1"))
    (moved / "model" / "README.md").write_text("A card")
    assert Run(moved / "run").config.model == str(moved / "model")
    assert to_do(Run(moved / "run")) == []
    run = Run.create(moved / "task.toml", moved / "run")
    assert (run.config.ppo.episodes, to_do(run)) == (16, [])

    (moved / "prompts.txt").write_text("".join(f"Day {n}\n\n" for n in reversed(range(40))))
    run_all(run)
    assert len(run.versions()) == 1
    alone = shutil.move(moved / "run", tmp_path / "alone")
    shutil.rmtree(moved)
    assert to_do(Run(alone)) == []


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("taste.py", TASTE.replace("return ", "return -"), "the labeler changed"),
        ("helper.py", "size = lambda text: -len(text)\n", "the labeler changed"),
        (
            "prompts.txt",
            "".join(f"Dax {n}\n" for n in range(40)),
            "the training prompts changed; the validation prompts changed",
        ),
    ],
    ids=["judge", "its helper", "prompts"],
)
def test_an_edit_is_noticed_whatever_the_files_time(project, capsys, file, text, reason):
    stat = (project / file).stat()
    (project / file).write_text(text)
    os.utime(project / file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    capsys.readouterr()
    run_all(run := Run(project / "run"))
    announced, _, _ = capsys.readouterr().err.partition("Labeling")
    assert f"Will run ppo: {reason}; it starts again, and version 1 is kept" in announced
    if file != "prompts.txt":
        assert all(len(p.candidates[p.best]) == min(map(len, p.candidates)) for p in Plan(run).picks)
    assert [version.is_current for version in run.versions()] == [False, True]


def test_ppo_alone_refuses_the_reward_of_another_judge(project):
    (project / "helper.py").write_text("size = lambda text: -len(text)\n")
    with pytest.raises(PreftuneError, match="no reward model for these settings"):
        run_stage(Run(project / "run"), "ppo")


def test_a_judge_that_is_edited_during_the_run_is_not_credited_with_its_picks(project):
    edit = f"open({str(project / 'taste.py')!r}, 'w').write({TASTE.replace('return ', 'return -')!r})"
    (project / "taste.py").write_text(f"def judge(prompt, reply):\n    {edit}\n    return reply.count('e')\n")
    run_all(run := Run(project / "run"))
    assert "label" in to_do(run)
    run_all(run)
    assert all(len(p.candidates[p.best]) == min(map(len, p.candidates)) for p in Plan(run).picks)


def test_other_weights_in_the_same_folder_are_noticed(project):
    save_tiny_model(project / "model", initializer_range=0.05)
    assert Run(project / "run").status().reasons["prompts"] == "model changed"


def test_modules_of_the_same_name_are_kept_apart(tmp_path):
    for name, sign in ("a", 1), ("b", -1):
        (tmp_path / name).mkdir()
        (tmp_path / name / "json.py").write_text(
            "def judge(p, r):\n    import helper\n    return helper.SIGN\n"
        )
        (tmp_path / name / "helper.py").write_text(f"SIGN = {sign}")
    references = [f"{tmp_path}/{name}/json:judge" for name in "ab"]
    assert [judge(["p"], ["r"]) for judge in list(map(load_function, references)) * 2] == [[1], [-1]] * 2
    assert len(set(map(function_digest, references))) == 2
    assert hasattr(__import__("json"), "loads")


@pytest.mark.parametrize("key", ["model", "reward__encoder"])
def test_a_run_cannot_read_its_own_outputs(make_run, key):
    run_all(run := make_run())
    with pytest.raises(PreftuneError, match="this run writes itself"):
        make_run(**{key: run.folder / "policy"})
    assert to_do(run) == []


def test_a_prompt_folder_may_hold_the_run(make_run, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"Day {n}\n" for n in range(40)))
    run_all(run := make_run(prompts__source=tmp_path))
    assert to_do(run) == []


def write_picks(path, best, days=range(24)):
    path.write_text(
        "prompt,candidate_0,candidate_1,best\n" + "".join(f"Day {n}, sun, mud,{'ab'[best]}\n" for n in days)
    )
    return path


def test_reversed_picks_in_a_new_store_retrain_the_reward_and_restart_the_tuning(make_run, tmp_path):
    import_picks(run := make_run(), write_picks(tmp_path / "wrong.csv", 1))
    run_all(run)
    for path in run.folder.glob("labels.sqlite*"):
        path.unlink()
    import_picks(run, write_picks(tmp_path / "right.csv", 0))
    assert "24 of the 24 picks that it learned from are gone" in run.status().reasons["ppo"]
    with pytest.raises(PreftuneError, match="no reward model for these settings"):
        run_stage(run, "ppo")
    run_all(run)
    assert [version.tuning.episodes for version in run.versions()] == [64, 64]


def test_a_second_imports_prompts_are_used(make_run, tmp_path):
    import_picks(run := make_run(prompts__source=""), write_picks(tmp_path / "first.csv", 0))
    run_all(run)
    first = run.prompts
    import_picks(run, write_picks(tmp_path / "second.csv", 0, range(24, 48)))
    run_all(run)
    assert len(run.prompts.keys) == 48
    assert {*first.held_out} <= {*run.prompts.held_out}


def test_other_rounds_give_what_a_fresh_run_gives(make_run):
    run_all(make_run())
    run_all(changed := make_run(labels__rounds=2))
    run_all(fresh := make_run("fresh", labels__rounds=2))
    assert Plan(changed).picks == Plan(fresh).picks
    assert_close(weights(changed), weights(fresh), rtol=0, atol=0)


def test_a_discarded_checkpoint_is_never_resumed(make_run):
    run_all(make_run(labels__total=24))
    run_all(again := make_run(labels__total=16, ppo__episodes=128))
    run_all(fresh := make_run("fresh", ppo__episodes=128))
    assert metrics(again) == metrics(fresh)


def test_fewer_episodes_than_were_tuned_are_announced_and_the_work_is_kept(make_run, capsys):
    stop_at(make_run(ppo__episodes=160, ppo__checkpoint_seconds=0), 3)
    assert "below the 96 that were tuned" in make_run(ppo__episodes=64).status().reasons["ppo"]
    run_all(run := make_run(ppo__episodes=64))
    assert (
        "(ppo.episodes is below the 96 that were tuned). It is kept as version 1" in capsys.readouterr().err
    )
    assert [(v.tuning.episodes, v.settings["ppo.episodes"]) for v in run.versions()] == [(96, 160), (64, 64)]
    assert "ppo.episodes is below the 64" in make_run(ppo__episodes=32).status().reasons["ppo"]
