"""Rounds, continuing a finished run, and runs that go wrong."""

import json

import pytest
from conftest import metrics, weights
from safetensors.torch import load_file
from torch.testing import assert_close

from preftune import run_all, run_stage
from preftune.labels.store import Store
from preftune.report.summaries import summary_stats
from preftune.run.plan import Plan
from preftune.run.recipes import build_config
from preftune.run.rounds import Round, schedule
from preftune.runner import models

TASTES = """
def spaces(prompt, reply):
    return reply.count(" ")

def flipped(prompt, reply):
    return -reply.count(" ")

def capitals(prompt, reply):
    return sum(map(str.isupper, reply))

def some_capitals(prompt, reply):
    return -abs(capitals(prompt, reply) - 2)
"""
ROUNDS = {"labels__total": 36, "labels__rounds": 3, "ppo__episodes": 192}


def test_the_schedule_by_hand():
    config = build_config(
        {"labels.total": 100, "labels.initial": 20, "labels.rounds": 4, "ppo.episodes": 256}
    )
    assert schedule(config) == [Round(2, 0, 55), Round(4, 0, 80), Round(6, 0, 95), Round(8, 0, 100)]


def test_rounds_stage_by_stage_equal_one_run_and_later_questions_come_from_the_policy(make_run, preftune):
    whole, steps, offline = (
        make_run("whole", **ROUNDS),
        make_run("steps", **ROUNDS),
        make_run(labels__total=20),
    )
    run_all(whole)
    trained_on = []
    while command := steps.status().next:
        assert preftune(*command.split()[1:])[0] == 0
        if command.split()[1] == "ppo":
            trained_on.append(steps.state.records.reward.result.labels)
    assert trained_on == [20, 32, 36]
    assert metrics(steps) == metrics(whole)
    assert_close(weights(steps), weights(whole), rtol=0, atol=0)
    run_stage(offline, "label")
    run_stage(offline := make_run(labels__total=32), "label")
    assert Plan(offline).picks[:20] == Plan(whole).picks[:20]
    assert Plan(offline).picks[20:] != Plan(whole).picks[20:32]


def test_rounds_resume_from_any_interruption(make_run, monkeypatch):
    whole, broken = (make_run(name, **ROUNDS, ppo__checkpoint_seconds=0) for name in ("whole", "broken"))
    run_all(whole)
    calls, stops = [], 0

    def interrupt_sometimes(store):
        calls.append(1)
        if len(calls) > 4 + stops // 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "require_not_halted", interrupt_sometimes)
    while broken.status().next:
        calls.clear()
        try:
            run_all(broken)
        except KeyboardInterrupt:
            stops += 1
    assert stops >= 3
    assert metrics(broken) == metrics(whole)
    assert_close(weights(broken), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize("more", [{"ppo__episodes": 128}, {"labels__total": 24}])
def test_more_episodes_or_labels_continue_a_finished_run(make_run, more):
    run_all(run := make_run())
    before = metrics(run)
    run_all(run := make_run(**more))
    assert metrics(run).startswith(before)
    assert metrics(run).count("\n") == 4
    assert run.status().next is None


def run_against(make_run, tmp_path, labeler, reward):
    (tmp_path / "tastes.py").write_text(TASTES)
    names = {
        "labeler__function": f"{tmp_path}/tastes:{labeler}",
        "reward__function": f"{tmp_path}/tastes:{reward}",
    }
    settings = {
        "ppo__episodes": 4800,
        "ppo__lr": 0.01,
        "ppo__kl_limit": 100,
        "ppo__adaptive_beta": False,
        "ppo__beta": 0.0,
    }
    run = make_run(**names, **settings, reward__kind="function", eval__prompts=100)
    return run, run_all(run)


def test_a_reward_with_its_sign_flipped_is_caught_and_the_untuned_model_kept(make_run, tmp_path, tiny):
    run, _ = run_against(make_run, tmp_path, "spaces", "flipped")
    (problem,) = run.status().problems
    assert "wrong sign" in problem
    assert "wrong sign" in (run.folder / "report.html").read_text()
    assert metrics(run).count("\n") < run.config.ppo.iterations
    assert_close(weights(run), load_file(f"{tiny}/model.safetensors"), rtol=0, atol=1e-7)


def test_an_exploited_reward_is_caught_and_the_last_healthy_model_kept(make_run, tmp_path):
    run, result = run_against(make_run, tmp_path, "some_capitals", "capitals")
    tuning = run.state.records.ppo.result
    assert "it is exploited" in tuning.problems[0]
    assert 0 < tuning.episodes < 32 * metrics(run).count("\n") < 4800
    assert result.win_rate_ci[0] > 0.5
    assert not set(run.prompts.validation) & {*run.prompts.held_out, *run.prompts.train}


def test_summary_figures_by_hand():
    stats = summary_stats(["The cat sat. A dog ran."], ["The cat sat. It ran."], [["no", "the cat ran"]])
    assert (stats["copied_sentences"], stats["copied_1_grams"], stats["copied_2_grams"]) == (0.5, 0.8, 0.5)
    assert (stats["rouge1"], stats["rouge2"]) == pytest.approx((2 * 3 / 8, 2 * 1 / 6))


def test_a_summary_run_warm_starts_on_training_references_and_reports_rouge(make_run, tmp_path):
    rows = [
        {"prompt": [f"Day {n}.", "It rained.", "We left.", "The end."], "gist": "It rained."}
        for n in range(60)
    ]
    (tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"prompts__source": str(tmp_path / "posts.jsonl"), "prompts__reference": "gist"}
    warm = {"warm_start__epochs": 10, "warm_start__lr": 0.01, "sampling__temperature": 0.3}
    run = make_run(**source, **warm, prompts__suffix="\n\nTL;DR:", eval__summaries=True, labels__total=40)
    summaries = run_all(run).summaries
    assert run.prompts.train[0].endswith("The end.\n\nTL;DR:")
    assert run.state.records.warm_start.result.examples == len(run.prompts.train)
    assert models.untuned(run).name.endswith("warm")
    assert summaries.reference["rouge1"] > 0.3
    assert summaries.first_sentences["rouge1"] == pytest.approx(2 * 2 / 8)
    assert summaries.first_sentences["copied_sentences"] == 1
    assert abs(json.loads(metrics(run).splitlines()[0])["kl"]) < 1e-4
    assert "ROUGE-1" in (run.folder / "report.html").read_text()


def test_people_label_each_round_and_their_picks_can_reject_a_policy(make_run, people):
    def prefer_the_untuned(question):
        return min(
            {*range(len(question.candidates))} - {*question.marked}, key=question.candidates.__getitem__
        )

    people.choose = prefer_the_untuned
    run = make_run(labeler__kind="human", labels__total=96, labels__rounds=2, eval__comparisons=4)
    run_all(run)
    assert [len(pick.marked) for pick in Plan(run).picks] == [0] * 72 + [2, 0] * 12
    assert "tuned model fell from 50% to 0%" in run.status().problems[0]
    assert run.state.records.ppo.result.episodes == 32
    assert "96 picks by 1 person" in (run.folder / "policy" / "README.md").read_text()
