import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "pipeline" / "preftune"
# Each imports only from those before it.
LAYERS = """errors digest config results console data labels report compute ppo toys
    lm reward tuning stages run runner cli"""
NO_TORCH = ("torch", "transformers", "preftune.compute", "preftune.ppo", "preftune.lm", "preftune.reward")
FORBIDDEN = {
    "data": NO_TORCH,
    "labels": NO_TORCH,
    "ppo": ("transformers", "gymnasium", "preftune.labels", "preftune.data"),
    "toys": ("transformers",),
    "stages": ("preftune.stages",),
    "run": (*NO_TORCH, "preftune.stages"),
}


def imports(place):
    files = list(place.rglob("*.py")) or [place.with_suffix(".py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {
        f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names
    }


def parts(place):
    return {name.split(".")[1] for name in imports(place) if name.startswith("preftune.")}


def test_imports_point_one_way():
    layers = LAYERS.split()
    assert {path.stem for path in PACKAGE.iterdir() if path.name[0] != "_"} == {*layers, "py"}
    for number, layer in enumerate(layers, 1):
        assert parts(PACKAGE / layer) <= set(layers[:number]), layer


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_a_layer_keeps_to_its_job(layer):
    assert imports(PACKAGE / layer)
    assert [name for name in imports(PACKAGE / layer) if name.startswith(FORBIDDEN[layer])] == []


def test_the_app_opens_without_torch():
    check = "from preftune.runner.app.hosting import Shelf; import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_app_knows_no_run_and_no_model():
    assert parts(ROOT / "labeling_ui") <= set(LAYERS.split()[: LAYERS.split().index("labels") + 1])
