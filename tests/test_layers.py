"""Imports point down the table in docs/architecture.md, and name nothing private of another library."""

import ast
import subprocess
import sys
from pathlib import Path

import msi_fill

ROOT = Path(msi_fill.__file__).parent
STEPS = {"sources", "clouds", "methods", "quality"}
# Whatever isn't named is the core, the lowest layer.
LAYERS = [{"__init__", "__main__"}, {"cli", "accessor"}, {"jobs", "demo"}, {"api"}, {"engine"}, {"output"}, STEPS]


def layer(part):
    return next((depth for depth, parts in enumerate(LAYERS) if part in parts), len(LAYERS))


def imports():
    """The importing layer, and the dotted name that it imports."""
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = getattr(node, "module", "").split(".") if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    yield Path(path.relative_to(ROOT).parts[0]).stem, [*start, *alias.name.split(".")]


def test_imports_point_down_and_steps_do_not_import_one_another():
    edges = {(part, name[1]) for part, name in imports() if name[0] == "msi_fill" and len(name) > 1}
    assert ("engine", "methods") in edges
    assert not [(a, b) for a, b in edges if a != b and layer(b) <= layer(a) and layer(b) < len(LAYERS)]


def test_no_private_name_is_imported():
    assert not [name for _, name in imports() if any(part[0] == "_" and part[:2] != "__" for part in name)]


def test_methods_load_without_torch():
    code = "import sys, msi_fill.methods as m; m.settings_help(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
