"""Models, runs, people and a browser for the tests."""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers
from browsing import QUIET, App
from playwright.sync_api import sync_playwright
from safetensors.torch import load_file
from tiny_models import ARCHITECTURES, save_tiny_model

from preftune import Run, run_all
from preftune.cli.main import main
from preftune.labels.store import Question, Store
from preftune.runner.people import People

# The models are too small for a second thread to help, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def weights(run, name="policy"):
    return load_file(run.folder / name / "model.safetensors")


def metrics(run):
    return (run.folder / "metrics.jsonl").read_text()


def to_do(run):
    return [stage for stage, state in run.status().stages.items() if state == "to do"]


def stop_at(run, batches):
    """Ctrl-C, just after the checkpoint of this PPO iteration."""

    def interrupt(store):
        if (
            run.state.checkpoint
            and not run.state.checkpoint.is_kept
            and run.state.checkpoint.course.end == batches
        ):
            raise KeyboardInterrupt

    with patch.object(Store, "require_not_halted", interrupt), pytest.raises(KeyboardInterrupt):
        run_all(run)


@pytest.fixture
def people(monkeypatch):
    """Stands in for the app. `people.choose(question)` gives a candidate, a text, or None for all bad."""
    person = SimpleNamespace(choose=lambda question: 0)

    def collect(app, task, ask, pause=None):
        desk, store = app.desk, app.run.store
        desk.task = task
        while store.count_answers(task.counted) < (pause or task.total):
            while not (showing := desk.question_for("someone")):
                ask(1)
            sql = "SELECT candidates, marked, shown_order FROM answers JOIN questions q ON q.id = question"
            candidates, marked, order = map(
                json.loads, store.rows(f"{sql} WHERE ticket = ?", [showing.ticket])[0]
            )
            best = person.choose(Question(0, showing.prompt, candidates, marked))
            if isinstance(best, str):
                desk.write(showing.ticket, best)
            elif best is None:
                desk.answer(showing.ticket, "all_bad")
            else:
                desk.answer(showing.ticket, "pick", order.index(best))
        desk.task = task if pause else None

    monkeypatch.setattr(People, "open", lambda app: None)
    monkeypatch.setattr(People, "collect", collect)
    return person


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("chat"), "llama", chat=True)


@pytest.fixture(scope="session")
def teachable(tmp_path_factory):
    """A chat model whose frozen output layer is large enough for its trunk to make it sure of a token."""
    return save_tiny_model(tmp_path_factory.mktemp("teachable"), "llama", chat=True, initializer_range=0.25)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    settings = {"intermediate_size": 64, "max_position_embeddings": 64, "pad_token_id": 0}
    folder = save_tiny_model(tmp_path_factory.mktemp("bert"), "bert", 300, transformers.AutoModel, **settings)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="<end>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session", params=ARCHITECTURES)
def any_tiny(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def make_run(tiny, tiny_encoder, tmp_path):
    """A small run. `ppo__lr=0` sets `ppo.lr`."""

    def make(name="run", **overrides):
        settings = {"model": tiny, "device": "cpu", "precision": "fp32", "sampling.max_tokens": 8}
        settings |= {"labels.total": 16, "ppo.episodes": 64, "ppo.lr": 1e-3, "eval.prompts": 8}
        settings |= {"reward.encoder": tiny_encoder}
        settings |= {key.replace("__", "."): value for key, value in overrides.items()}
        return Run.create("smoke", tmp_path / name, settings)

    return make


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as driver:
        yield driver


@pytest.fixture(scope="module")
def browser(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def app(make_run, tmp_path, browser):
    with ExitStack() as stack:
        yield App(make_run, tmp_path, browser, stack)


@pytest.fixture
def preftune(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["preftune", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return call
