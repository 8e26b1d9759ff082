"""The package's modules import one another without a cycle."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest


def build_import_graph(package_directory):
    """Map each module to those of the package that it imports, at any level of nesting."""
    paths = {
        ".".join(path.relative_to(package_directory.parent).with_suffix("").parts): path
        for path in package_directory.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {}
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                imported |= {name if name in paths else node.module for name in names}
        graph[module] = imported & paths.keys()
    return graph


def find_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_package_has_no_import_cycle():
    graph = build_import_graph(Path(__file__).parents[1] / "highdim_tf")
    assert graph["highdim_tf"]
    assert find_cycle(graph) == []


@pytest.mark.parametrize(
    "source",
    [
        "if TYPE_CHECKING:\n    from package.first import Name",
        "def load():\n    import package.first",
        "from package import first",
    ],
)
def test_nested_import_counts_toward_a_cycle(tmp_path, source):
    (directory := tmp_path / "package").mkdir()
    (directory / "first.py").write_text("from package.second import load")
    (directory / "second.py").write_text(source)
    assert set(find_cycle(build_import_graph(directory))) == {"package.first", "package.second"}
