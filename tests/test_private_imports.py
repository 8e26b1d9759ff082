"""Private TensorFlow APIs may change in any release, so one small module holds their imports."""

import ast

from tests.support import ROOT

PRIVATE_PACKAGE = "tensorflow.python."
MAX_LINE_COUNT = 60


def has_private_import(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [f"{prefix}{alias.name}." for alias in node.names]
    return any(name.startswith(PRIVATE_PACKAGE) for name in names)


def test_every_form_of_private_import_is_detected():
    assert has_private_import("import tensorflow.python.eager")
    assert has_private_import("from tensorflow import python")
    assert has_private_import("def f():\n    from tensorflow.python.framework import ops")
    assert not has_private_import("import tensorflow as tf")


def test_one_small_module_imports_private_tensorflow_apis():
    sources = {path: path.read_text("utf-8") for path in (ROOT / "highdim_tf").rglob("*.py")}
    paths = [path for path, source in sources.items() if has_private_import(source)]
    assert [path.parent.name for path in paths] == ["_core"], paths
    assert len(sources[paths[0]].splitlines()) <= MAX_LINE_COUNT
