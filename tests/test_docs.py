"""The manual's code runs, and the package works once built."""

import inspect
import re
import shutil
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest

import highdim_tf as hd
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


# The test of the built package runs the README.
@pytest.mark.parametrize("page", filter(extract_code, PAGES[1:]), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(extract_code(page), page.name, "exec"), {})
    plt.close("all")


def test_reference_names_every_public_argument():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    objects = (hd.PIDEProblem, hd.solve, hd.DeepSplitting, hd.DeepBSDE, hd.MultilevelPicard)
    names = [name for item in objects for name in inspect.signature(item).parameters]
    names += [name for name in dir(hd.PIDESolution) if not name.startswith("_")]
    assert [name for name in (*hd.__all__, *names) if not re.search(rf"\b{name}\b", text)] == []


def test_built_package_runs_the_readme_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "highdim_tf", source / "highdim_tf")
    for name in ("README.md", "setup.cfg", "pyproject.toml"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", target, source], check=True)
    # Importing the package leaves TensorFlow Probability for later.
    code = "import sys, highdim_tf\nassert 'tensorflow_probability' not in sys.modules\n"
    code += "import warnings\n" + "".join(
        f"warnings.simplefilter('error', highdim_tf.{name})\n"
        for name in ("ConvergenceWarning", "CoverageWarning")
    )
    code += extract_code(PAGES[0]) + "print(hd.__file__, hd.problems.reference('fisher_kpp').value)"
    output = run_python(code, cwd=tmp_path, env={"PYTHONPATH": str(target)})
    assert f"{target / 'highdim_tf' / '__init__.py'} 0.99078" in output
