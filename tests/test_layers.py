"""Imports point down the table in docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import msi_fill

ROOT = Path(msi_fill.__file__).parent
STEPS = {"sources", "clouds", "methods", "quality"}
# Whatever isn't named is vocabulary, the lowest layer.
LAYERS = [
    {"__init__", "__main__"},
    {"cli", "accessor"},
    {"jobs", "demo"},
    {"files", "arrays"},
    {"engine"},
    {"output"},
    STEPS,
]


def layer(part):
    return next((depth for depth, parts in enumerate(LAYERS) if part in parts), len(LAYERS))


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("msi_fill"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def test_imports_point_down_and_steps_do_not_import_one_another():
    edges = {(Path(p.relative_to(ROOT).parts[0]).stem, to) for p in ROOT.rglob("*.py") for to in imported_parts(p)}
    assert ("engine", "methods") in edges
    assert not [(a, b) for a, b in edges if a != b and layer(b) <= layer(a) and layer(b) < len(LAYERS)]


def test_methods_load_without_torch():
    code = "import sys, msi_fill.methods as m; m.settings_help(); assert not {'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
