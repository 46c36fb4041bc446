import json
from collections import Counter

import pytest
import torch
from conftest import stop_at
from tiny_models import save_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from preftune import PreftuneError, estimate, run_all, run_stage
from preftune.compute import memory
from preftune.lm.adapters import add_adapter
from preftune.lm.size import Size
from preftune.run.plan import Plan
from preftune.runner.estimate import pace
from preftune.runner.estimate.space import TOKENIZER_BYTES


@pytest.fixture
def huge(tmp_path):
    """Of 8 trillion weights, which are never read."""
    name = save_tiny_model(tmp_path / "huge", "llama")
    AutoConfig.from_pretrained(name, hidden_size=2**17, intermediate_size=2**23).save_pretrained(name)
    return name


def test_a_models_size_is_known_without_its_weights(any_tiny, make_run):
    model, size = AutoModelForCausalLM.from_pretrained(any_tiny), Size.of(any_tiny)
    assert size.weights == model.num_parameters()
    assert size.blocks == model.base_model.num_parameters(exclude_embeddings=True)
    adapted = add_adapter(model, make_run(lora__rank=3).config.lora, 0)
    assert 3 * size.widths == adapted.get_nb_trainable_parameters()[0]


def test_the_estimate_follows_the_work_that_is_left(make_run, monkeypatch, preftune):
    monkeypatch.setattr(pace, "_timed", lambda work, once=False: (work(), 0 if once else 1))
    run = make_run(ppo__episodes=512, ppo__checkpoint_seconds=0)
    whole = estimate(run)
    assert [*whole.stages] == ["sample", "label", "reward", "ppo", "eval"]
    assert not run.store.count_questions(Plan(run).origin)
    stop_at(run, 8)
    half = estimate(run)
    assert [*half.stages] == ["ppo", "eval"]
    stop_at(run, 12)
    left = [costs.stages["ppo"].seconds for costs in (whole, half, estimate(run))]
    assert left[0] > 2 * left[1] == pytest.approx(4 * left[2], rel=0.01)  # the first also draws ρ's replies
    assert [*json.loads(preftune("estimate", run.folder, "--json")[1])["stages"]] == ["ppo", "eval"]
    assert "in all" in preftune("estimate", run.folder)[1]
    run_all(run)
    assert preftune("estimate", run.folder)[:2] == (0, "Nothing is left to run.\n")


def test_stages_that_peoples_answers_will_bring_are_counted(make_run):
    run = make_run(labeler__kind="human", warm_start__epochs=1, labels__rounds=2, eval__comparisons=6)
    assert ([*(costs := estimate(run)).stages][:2], costs.answers) == (["warm_start", "sample"], 16 + 6)


def test_a_function_is_not_called_for_an_estimate(make_run):
    calls = Counter()
    estimate(make_run(labeler__function=lambda prompt, reply: calls.update([reply])))
    assert not calls


@pytest.mark.parametrize("rank", [0, 64])
def test_the_disk_that_tuning_takes(make_run, tmp_path, rank):
    run = make_run(
        model=save_tiny_model(tmp_path / "wide", hidden_size=192),
        lora__rank=rank,
        ppo__episodes=32,
        ppo__lr=1e-5,
        lora__lr=1e-5,
    )

    def used():
        return sum({(s := path.stat()).st_ino: s.st_size for path in run.folder.rglob("*")}.values())

    expected = estimate(run).stages["ppo"].disk - 2 * TOKENIZER_BYTES
    for stage in ("label", "reward"):
        run_stage(run, stage)
    before = used()
    run_stage(run, "ppo")
    assert expected == pytest.approx(used() - before, rel=0.15)


@pytest.mark.parametrize("command", ["sample", "label", "estimate"])
def test_a_model_that_cannot_fit_is_refused_before_anyone_labels(make_run, huge, preftune, command):
    run = make_run(model=huge, labeler__kind="human")
    code, _, error = preftune(command, run.folder)
    assert code == 1
    assert "GiB of memory" in error and "lora.rank" in error and "http" not in error


def test_the_memory_of_another_machine_can_be_named(make_run, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "CONTAINER_LIMIT", tmp_path / "memory.max")
    memory.CONTAINER_LIMIT.write_text("max\n")
    assert memory.capacity(torch.device("cpu")) > 2**30
    memory.CONTAINER_LIMIT.write_text(f"{2**29}\n")
    with pytest.raises(PreftuneError, match="has 512 MiB"):
        run_stage(make_run(), "sample")
    run_stage(make_run(memory__gib=2), "sample")
