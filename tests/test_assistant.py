"""A chat model, a system prompt, a LoRA adapter, and a person who writes replies."""

import json
import shutil
from itertools import count

import pytest
import torch
from conftest import metrics, to_do
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from tiny_models import save_tiny_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from preftune import Bench, PreftuneError, RewardModel, Run, import_picks, restore, run_all, run_stage
from preftune.compute.device import placement
from preftune.data.conversations import pack
from preftune.labels.desk import Desk
from preftune.labels.store import PEOPLE
from preftune.lm.chat import add_system_prompt, encode_prompts
from preftune.lm.loading import load_tokenizer
from preftune.lm.packing import Group
from preftune.run.plan import Plan
from preftune.tuning import export

SYSTEM = 'Be "brief". {{ 7 * 7 }} {% endif %} \\n\n\tÿ 你好 😀'
GOOD = "the door"
IDS = torch.arange(1, 9)[None]


@pytest.fixture
def assistant(make_run, teachable):
    def make(**changes):
        settings = {
            "model": teachable,
            "prompts__system": SYSTEM,
            "labeler__kind": "human",
            "eval__comparisons": 4,
        }
        settings |= {
            "lora__rank": 8,
            "lora__warm_lr": 0.02,
            "lora__lr": 0.005,
            "reward__relevance": True,
            "ppo__episodes": 32,
        }
        settings |= {"warm_start__epochs": 8, "warm_start__after": 8, "reward__norm_samples": 16}
        return make_run(**settings | changes)

    return make


def writing(people):
    """Half of the answers are written, and the rest are picks or all bad."""
    turns = count()
    people.choose = lambda question: (
        1 if question.marked else [f"{GOOD} {(n := next(turns))}", f"{GOOD} {n}", 0, None][n % 4]
    )


def write_examples(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt, "reply": GOOD}) + "\n" for prompt in prompts))
    return path


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.text(st.characters(codec="utf-8"), min_size=1) | st.just(SYSTEM))
def test_a_system_prompt_in_the_template_equals_one_in_the_messages(tiny_chat, system):
    plain, carrying = (AutoTokenizer.from_pretrained(tiny_chat) for _ in "ab")
    add_system_prompt(carrying, system)
    spelled, own = (
        pack([{"role": "system", "content": t}, {"role": "user", "content": "Hi"}]) for t in (system, "Mine")
    )
    assert encode_prompts(carrying, ["Hi", own]) == encode_prompts(plain, [spelled, own])


def test_a_model_that_cannot_take_a_system_prompt_is_refused_before_any_labeling(make_run, tiny_chat):
    with pytest.raises(PreftuneError, match="needs a model with a chat template"):
        run_all(make_run(prompts__system="Be brief."))
    tokenizer = load_tokenizer(tiny_chat)
    tokenizer.chat_template = "{{ messages[-1].content }}"
    with pytest.raises(PreftuneError, match=r"ignores prompts\.system"):
        add_system_prompt(tokenizer, "Be brief.")


def test_written_replies_warm_the_model_while_the_person_labels(assistant, people):
    writing(people)
    result = run_all(run := assistant(warm_start__epochs=16))
    answers = run.store.rows(
        "SELECT origin, prompt, candidates, cut FROM questions q JOIN answers ON q.id = question"
        " WHERE pool = ? ORDER BY answers.id",
        [PEOPLE],
    )
    origins, prompts, candidates, cut = zip(*answers, strict=True)
    assert origins == (origins[0],) * 8 + (origins[8],) * 8 and origins[0] != origins[8]
    assert len(set(prompts)) == 16
    assert sum(texts.count("door") for texts in candidates[8:]) > 4 + 4 * sum(
        t.count("door") for t in candidates[:8]
    )
    assert json.loads(cut[0]) == [0, 1, 2, 3]
    records = run.state.records
    assert (records.warm_start.result.taught, records.reward.result.picks) == (8, 4)
    assert records.reward.result.sources.model_dump(include={"own", "written", "all_bad"}) == {
        "own": 12,
        "written": 8,
        "all_bad": 4,
    }
    assert abs(json.loads(metrics(run).splitlines()[0])["kl"]) < 1e-4  # ρ is the warm start
    assert result.policy.complete > 0.25 > result.reference.complete  # and "untuned" is the model before it
    assert not to_do(run)


def test_one_more_answer_or_an_undo_keeps_the_warm_start_and_a_new_file_does_not(assistant, people, tmp_path):
    people.choose = lambda question: GOOD
    run_stage(run := assistant(labels__total=24, warm_start__epochs=1), "label")
    made, desk = run.state.records.warm_start, Desk(run.store, Plan(run).labeling)
    desk.undo(desk.last_ticket("someone"))
    assert "warm_start" not in run.status().reasons
    people.choose = lambda question: "another"
    run_stage(run, "label")
    assert run.state.records.warm_start == made
    import_picks(run, write_examples(tmp_path / "good.jsonl", ["New"]))
    assert run.status().reasons["warm_start"] == "the replies to imitate changed"
    run.store.set_excluded("someone", True)
    run_stage(run, "sample")
    assert run.state.records.warm_start.result.taught == 1


@pytest.mark.parametrize("rank", [0, 8])
def test_examples_feed_the_warm_start_and_the_reward_but_never_from_held_out_prompts(
    assistant, people, tmp_path, rank
):
    run_stage(run := assistant(lora__rank=rank, warm_start__lr=0.01, labels__total=8), "sample")
    assert run.state.records.warm_start is None
    split = run.prompts
    import_picks(
        run, write_examples(tmp_path / "good.jsonl", split.train[:24] + split.held_out + split.validation)
    )
    run_stage(run, "label")
    run_stage(run, "reward")
    assert run.state.records.warm_start.result.taught == 24
    scores = Bench(run).scores(split.held_out, [[GOOD, " sheing", "It was"]] * len(split.held_out))
    assert all(good > max(others) for good, *others in scores)


def test_the_export_carries_the_system_prompt_and_the_judged_settings(
    assistant, people, teachable, monkeypatch
):
    writing(people)
    monkeypatch.setattr(export, "SHARD_BYTES", 60_000)
    run_all(run := assistant(eval__temperature=0.5))
    policy, bench = run.folder / "policy", Bench(run)
    assert len(list(policy.glob("model-*.safetensors"))) > 1
    tokenizer, model = AutoTokenizer.from_pretrained(policy), AutoModelForCausalLM.from_pretrained(policy)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)[
        "input_ids"
    ]
    assert SYSTEM in tokenizer.decode(ids)
    assert bench.policy.model.encode(["Hi"]) == [ids] == encode_prompts(bench.reward.tokenizer, ["Hi"])
    served = (model(torch.tensor([[*ids, 5]])).logits[0, -2] / 0.7).log_softmax(-1)[5]
    assert_close(bench.policy.model.logprobs([Group(ids, [[5]])]).logprobs[0, 0], served, atol=1e-4, rtol=0)
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(teachable), run.folder / "adapter"
    )
    assert_close(adapted(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)
    assert model.generation_config.temperature == 0.5

    run = assistant(eval__temperature=0.3)
    assert to_do(run) == ["eval"]
    run_all(run)
    assert json.loads((policy / "generation_config.json").read_text())["temperature"] == 0.3
    shutil.rmtree(policy)
    restore(run, 1)
    again = AutoModelForCausalLM.from_pretrained(policy)
    assert again(IDS).logits.equal(model(IDS).logits) and again.generation_config.temperature == 0.3


def test_one_base_serves_every_model_and_the_reward_keeps_no_copy_of_it(assistant, people, tmp_path):
    writing(people)
    run_all(
        run := assistant(
            name="project/run", model=save_tiny_model(tmp_path / "project/model", "llama", chat=True)
        )
    )
    bench = Bench(run)
    trunks = bench.policy.model.trunk, bench.reference.model.trunk, bench.reward.trunk
    assert len({id(trunk.get_input_embeddings().weight) for trunk in trunks}) == 1
    assert [path.name for path in (run.folder / "reward").glob("*.safetensors")] == ["head.safetensors"]
    score = bench.reward(["Hi"], [GOOD])
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert RewardModel.load(moved / "run/reward", placement(run.config))(["Hi"], [GOOD]) == score
    assert not to_do(Run(moved / "run"))
    save_tiny_model(moved / "model", "llama", chat=True, initializer_range=0.1)
    with pytest.raises(PreftuneError, match="has changed or gone"):
        RewardModel.load(moved / "run/reward")


def test_a_reward_on_the_shared_base_scores_as_one_with_a_trunk_of_its_own(assistant, people):
    scores = []
    for rank in (0, 8):
        run = assistant(name=str(rank), lora__rank=rank, warm_start__epochs=0, reward__depth=0.5)
        for stage in ("label", "reward"):
            run_stage(run, stage)
        scores.append(Bench(run).scores(["Hi"], [[GOOD, "", "It was"]])[0])
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_a_person_who_finds_everything_bad_is_told_what_to_do(assistant, people):
    people.choose = lambda question: None
    with pytest.raises(PreftuneError, match="write some replies"):
        run_all(assistant())


def test_a_written_reply_is_no_verdict_against_the_tuned_model(assistant, people):
    people.choose = lambda question: GOOD if len(question.candidates) == 4 else 0
    run_all(run := assistant(warm_start__epochs=0, labels__total=96, labels__rounds=2, ppo__episodes=64))
    assert sum(bool(pick.marked) for pick in Plan(run).picks) == 12
    assert not run.status().problems


def test_a_warm_start_goes_when_all_that_it_learned_from_is_left_out(assistant, people):
    people.choose = lambda question: GOOD
    run_stage(run := assistant(warm_start__epochs=1), "label")
    run.store.set_excluded("someone", True)
    run_stage(run, "sample")
    assert not (run.state.records.warm_start or (run.folder / "warm").exists())
