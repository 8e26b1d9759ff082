"""Each layer of the package imports only from the layers before it."""

import ast
from functools import cache

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "highdim_tf"
LAYERS = (
    *("_core", "_problem", "_equation", "_model", "_solution", "_simulation", "_runtime"),
    *("_pilot", "_fitting", "_estimation", "_solvers", "_density", "_coupling"),
)


@cache
def find_imports(path):
    """Return the package's modules that this one imports, anywhere in the file."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    assert "highdim_tf" not in names, f"{path} imports the whole package"
    paths = (ROOT.joinpath(*name.split(".")).with_suffix(".py") for name in names)
    return {item for item in paths if item.is_relative_to(PACKAGE) and item.exists()}


def test_every_module_has_a_layer():
    directories = {path.parent.name for path in PACKAGE.glob("*/*.py")}
    assert directories == {*LAYERS, "problems"}
    assert len(list(PACKAGE.glob("*.py"))) <= 6


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_follow_the_layer_order(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for path in (PACKAGE / layer).glob("*.py"):
        assert [item for item in find_imports(path) if item.parent.name not in allowed] == [], path


@pytest.mark.parametrize("module", ["_solution/solution.py", "_solvers/picard.py"])
def test_module_does_not_import_fitting_code(module):
    needed, pending = set(), [PACKAGE / module]
    while pending:
        fresh = find_imports(pending.pop()) - needed
        needed |= fresh
        pending += fresh
    assert needed
    assert [path for path in needed if path.parent.name == "_fitting"] == []
