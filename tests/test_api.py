"""The Python API, and the examples in the docs."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from conftest import to_do

from preftune import Evaluation, PreftuneError, Run, run_all
from preftune.labels.callables import callable_digest
from preftune.run import recipes

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```python" in page.read_text("utf-8")
]
DAYS = [f"Day {n}" for n in range(40)]


def in_a_notebook(*cells):
    """The digest of `judge` after each cell."""
    names, digests = {"__name__": "__main__"}, []
    for cell in cells:
        exec(cell, names)
        digests.append(callable_digest(names["judge"]))
    return digests


def test_a_list_and_a_callable_make_a_run_that_knows_them_by_content(make_run, preftune):
    def judge_by(letter):
        def count(prompt, reply):
            calls.append(reply)
            return reply.count(letter)

        calls = []
        return count, calls

    judge, calls = judge_by("e")
    result = run_all(run := make_run(prompts__source=DAYS, labeler__function=judge))
    assert isinstance(result, Evaluation)
    assert (result.judge, sorted(run.prompts.keys)) == ("count", sorted(DAYS))
    count = len(calls)
    assert run_all(make_run(prompts__source=iter(DAYS), labeler__function=judge)) == result
    assert len(calls) == count > 64
    assert to_do(make_run(labeler__function=judge_by("e")[0])) == []
    assert "All done" in preftune("status", run.folder)[1]
    assert "label" in to_do(make_run(labeler__function=judge_by("a")[0]))
    assert "pass it to Run.create again" in preftune("label", run.folder)[2]


def test_a_config_can_be_a_dict(tiny, tmp_path):
    config = {"model": Path(tiny), "prompts": {"source": DAYS}, "reward": {"function": lambda p, r: len(r)}}
    run = Run.create(config | {"ppo.lr": 0.1}, tmp_path / "run", {"ppo": {"episodes": 32}})
    assert (run.config.reward.kind, run.config.ppo.episodes, run.config.model) == ("function", 32, tiny)
    run = Run.create(config | {"ppo.lr": 0.2}, tmp_path / "run")
    assert (run.config.ppo.lr, run.config.ppo.episodes) == (0.2, 32)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prompts.source": []}, "no prompts"),
        ({"prompts.source": ["a", 3]}, "row 2: 'prompt' is not text"),
        ({"prompts.source": ["a" * 1_000_001]}, "longer than the limit"),
        ({"labeler.function": 3}, "labeler.function"),
        ({"ppo.lr": len}, "ppo.lr"),
        ({"ppo.epsiodes": 1}, "did you mean"),
    ],
)
def test_bad_settings_raise_and_leave_no_folder(tmp_path, settings, cause):
    with pytest.raises(PreftuneError, match=re.escape(cause)):
        Run.create("smoke", tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_a_callables_digest_follows_what_it_does():
    first = "WORDS = {'a', 'b'}\ndef hits(r): return len(WORDS & {*r})\ndef judge(p, r): return hits(r)"
    same = "\n\ndef judge(p, r):\n    '''Counts.'''\n    # a note\n    return hits(r)\nother = 1"
    changes = ["WORDS.add('c')", "def hits(r): return len(WORDS - {*r})", "def judge(p, r): return -hits(r)"]
    digests = in_a_notebook(first, same, *changes)
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4
    objects = "class J:\n    def __init__(s, k): s.k = k\n    def __call__(s, p, r): return s.k\njudge = J(1)"
    assert len(set(in_a_notebook(objects, "judge = J(1)", "judge = J(2)"))) == 2
    models = [partial(max, torch.nn.Linear(2, 2)) for _ in "ab"]
    assert callable_digest(models[0]) == callable_digest(models[0]) != callable_digest(models[1])


def test_importing_the_api_is_light_and_a_users_pipeline_module_is_no_obstacle(tmp_path):
    (tmp_path / "pipeline.py").write_text("raise SystemExit('mine')")
    code = (
        "import sys; from preftune import Run; Run.create('smoke', 'run'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    subprocess.run([sys.executable, "-m", "preftune", "status", "run"], check=True, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, tiny, make_run, tmp_path, monkeypatch):
    """With the tiny model in place of any that would be downloaded."""
    build, names = recipes.build_config, {"__name__": "__main__"}
    small = {"model": tiny, "reward.encoder": "", "precision": "fp32"}
    monkeypatch.setattr(recipes, "build_config", lambda settings: build(settings | small))
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    if '"runs/mine' in text:
        run_all(make_run("runs/mine"))
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    assert len(names) > 2
