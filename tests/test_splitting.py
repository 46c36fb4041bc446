"""No prompt that was labeled or trained on is used to test."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preftune import import_picks, run_stage
from preftune.config import Prompts
from preftune.data.splitting import divide, text_key
from preftune.lm.framing import Framer
from preftune.run.plan import Plan

DAYS = [f"On day {n} of the long voyage" for n in range(300)]


def sides(run):
    """By the number in each prompt."""
    return {
        int("".join(filter(str.isdigit, prompt))): side
        for side in ("train", "validation", "held_out")
        for prompt in getattr(run.prompts, side)
    }


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"prompts__prefix": "Log: ", "prompts__suffix": "\nThen:"},
        {"prompts__source": DAYS[:50:-1]},
        {"prompts__source": [day.upper() for day in DAYS] + [f"Night {n}" for n in range(300, 600)]},
    ],
    ids=["seed", "frame", "fewer", "more"],
)
def test_a_prompts_side_follows_from_its_text(make_run, change):
    common = {"prompts__source": DAYS, "eval__prompts": 60}
    run_stage(run := make_run(**common), "sample")
    before = sides(run)
    run_stage(make_run(**common | change), "sample")
    after = sides(run)
    assert [*before.values()].count("held_out") == 60
    assert len(shared := before.keys() & after.keys()) > 240
    assert {n: before[n] for n in shared} == {n: after[n] for n in shared}


def test_a_labeled_prompt_stays_in_training_when_more_are_held_out(make_run, people):
    common = {"prompts__source": DAYS, "labeler__kind": "human", "labels__total": 100}
    run_stage(run := make_run(**common, prompts__prefix="Log: "), "label")
    labeled = {int("".join(filter(str.isdigit, pick.prompt))) for pick in Plan(run).picks}
    run_stage(make_run(**common, prompts__prefix="Diary: ", eval__prompts=150), "sample")
    assert {sides(run)[n] for n in labeled} == {"train"}
    assert len(run.prompts.held_out) == 150


def test_picks_on_validation_and_held_out_prompts_never_train_the_reward(make_run, tmp_path):
    run_stage(run := make_run(prompts__source=DAYS, prompts__prefix="Log: "), "sample")
    rows = [{"prompt": f" {day.lower()}", "chosen": "a", "rejected": "b"} for day in DAYS]
    (tmp_path / "picks.json").write_text(json.dumps(rows))
    import_picks(run, tmp_path / "picks.json")
    picks = Framer(run.config, run.prompts).picks(Plan(run).imported, [])
    assert run.prompts.validation
    assert {pick.prompt.lower() for pick in picks} == {prompt.lower() for prompt in run.prompts.train}


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.sets(st.integers(0, 99), min_size=2), st.sets(st.integers(0, 99)), st.integers(1, 60), st.booleans()
)
def test_every_prompt_has_one_side_and_neither_main_side_is_empty(numbers, labeled, wanted, has_cuts):
    keys = {str(n): text_key(str(n), Prompts()) for n in numbers}
    labeled = {str(n) for n in labeled & numbers - {min(numbers)}}
    train, validation, held_out, _ = divide(keys, labeled, wanted, ("4", "e") if has_cuts else None)
    assert sorted(train + validation + held_out) == sorted(keys)
    assert held_out
    assert train
    assert labeled <= set(train)
