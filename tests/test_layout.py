import ast
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from preftune.errors import PreftuneError
from preftune.labels.store import PEOPLE, SCHEMA_VERSION, Store

ROOT = Path(__file__).parent.parent
ABOVE = (
    "preftune.cli.main",
    "preftune.cli.options",
    "preftune.runner.steps",
    "preftune.stages",
    "preftune.run.folder",
    "preftune.run.plan",
    "labeling_ui",
)
FORBIDDEN = {
    "pipeline/ppo": (*ABOVE, "preftune.lm", "preftune.labels", "preftune.toys", "transformers", "gymnasium"),
    "pipeline/labels": (*ABOVE, "preftune.lm", "preftune.ppo", "preftune.toys", "torch", "transformers"),
    "pipeline/lm": (*ABOVE, "preftune.toys"),
    "pipeline/toys": (*ABOVE, "preftune.lm", "transformers"),
    "pipeline/stages": ("preftune.cli.main", "preftune.cli.options", "preftune.runner.steps"),
}


def imports(folder):
    nodes = [
        node for file in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))
    ]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {
        f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names
    }


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_point_one_way(folder):
    assert imports(folder)
    assert [name for name in imports(folder) if name.startswith(FORBIDDEN[folder])] == []


def test_the_app_knows_only_the_labels():
    assert {name.split(".")[1] for name in imports("labeling_ui") if name.startswith("pipeline")} == {
        "labels"
    }


def test_a_version_1_store_opens_whole_and_a_newer_one_is_refused(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "labels.sqlite")) as database:
        database.executescript((ROOT / "tests" / "data" / "labels-v1.sql").read_text("utf-8"))
    store = Store(path)
    assert [(pick.prompt, pick.candidates[pick.best]) for pick in store.picks(PEOPLE)] == [("p0", " é c")]
    assert store.value("SELECT count(*) FROM answers") == 4
    store.rows(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    with pytest.raises(PreftuneError, match="newer preftune"):
        Store(path)
