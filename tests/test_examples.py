"""Runs the examples as a user would, each in a fresh process, and checks what they find."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest

from benchmarks.densities.grid import Line
from examples.refresh import execute

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
TIMEOUT = 300
ESTIMATE = r"(\S+) \+/- (\S+)"
# Quadrature after the Cole-Hopf transform.
WORKERS_TRUTH = 2.921015
# A difference of two reference prices, by `benchmarks.suite.options.default_risk`.
DEFAULT_RISK_DELTA = 0.00684


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("HIGHDIM_TF_QUICK", "1")
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def run_script(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert run.returncode == 0, run.stderr
    assert_no_warning(run.stderr)
    return run.stdout


def run_notebook(name, *expressions, pictures):
    """Return the values of the expressions once the notebook has run."""
    notebook = nbformat.read(EXAMPLES / name, as_version=4)
    report = f"print([np.asarray(value).tolist() for value in [{', '.join(expressions)}]])"
    notebook.cells.append(nbformat.v4.new_code_cell(report))
    execute(notebook, TIMEOUT)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    return ast.literal_eval(outputs[-1].text)


def assert_no_warning(text):
    assert not re.search("ConvergenceWarning|CoverageWarning", text), text


def solve_branching_mass():
    """The nine neutral traits stay normal, and their variance follows a Riccati equation."""
    line = Line(-2, 2)
    kernel = np.exp(-2 * np.subtract.outer(line.x, line.x) ** 2)

    def compute_rate(_, state):
        p, variance = state[:-1], state[-1]
        growth = 1 - (line.x**2 + 9 * variance) / 2 - line.integrate(kernel * p)
        return np.r_[line.compute_transport(p, 0, 0.025) + growth * p, 0.025**2 - variance**2]

    start = np.r_[line.create_normal(-0.2, 0.2), 0.2**2]
    return line.integrate(line.evolve(start, compute_rate, (0, 40))[:-1])


@pytest.mark.slow
def test_branching_notebook_matches_the_grid():
    (mass,) = run_notebook("branching.ipynb", "solution.mass().value", pictures=3)
    assert mass == pytest.approx(solve_branching_mass(), rel=4e-2)


@pytest.mark.slow
def test_filter_notebook_tracks_the_signal():
    mean, signal = run_notebook(
        "filtering.ipynb", "solution.mean().value", "signal[-1]", pictures=2
    )
    assert np.linalg.norm(np.subtract(mean, signal)) < np.linalg.norm(signal)


@pytest.mark.slow
def test_quickstart_meets_its_tolerance():
    printed = run_script("quickstart.py")
    value, error = map(float, re.search(ESTIMATE, printed).groups())
    assert value == pytest.approx(solve_branching_mass(), abs=2 * error)
    assert 0 < error <= 5e-2 * value
    assert re.search(r"converged +yes", printed)


@pytest.mark.slow
def test_server_replies_with_the_solution():
    printed = run_script("serve.py")
    differences = dict(re.findall(r"largest difference in (\w+): (\S+)", printed))
    assert differences.keys() == {"u", "grad_u"}
    assert all(float(difference) < 1e-5 for difference in differences.values())
    assert printed.count("True") == 4


@pytest.mark.slow
def test_two_workers_agree_on_the_answer(tmp_path):
    printed = run_script("two_workers.py", "--checkpoint-dir", tmp_path / "progress")
    first, second = (float(value) for value, _ in re.findall(ESTIMATE, printed))
    assert first == second == pytest.approx(WORKERS_TRUTH, rel=4e-3)
    assert any((tmp_path / "progress").iterdir())


@pytest.mark.slow
def test_population_moves_towards_the_optimum():
    traits, non_local, local = run_notebook(
        "trait_evolution.ipynb", "commonest_trait", "solution.value", "local.value", pictures=2
    )
    assert traits == sorted(traits)
    assert traits[0] == pytest.approx(0, abs=0.02)
    assert 0.7 < traits[-1] < 1
    assert non_local > 1.3 * local > 1


@pytest.mark.slow
def test_default_lowers_the_price():
    price, default_free, deltas, prices, read, later = run_notebook(
        "default_risk.ipynb",
        *("solution.value", "default_free", "deltas.value", "prices", "read", "later.value"),
        pictures=1,
    )
    assert price == pytest.approx(57.292, rel=1e-2)
    assert price < 0.98 * default_free
    assert np.mean(deltas) == pytest.approx(DEFAULT_RISK_DELTA, rel=0.02)
    assert np.argmax(read) == np.argmax(later) == np.argmin(prices)


@pytest.mark.slow
def test_calibration_recovers_the_parameters_of_the_quotes():
    (theta,) = run_notebook("calibration.ipynb", "theta", pictures=1)
    assert theta == pytest.approx([0.3, 0.5], rel=0.06)


@pytest.mark.slow
def test_neural_volatility_reduces_the_loss():
    (losses,) = run_notebook("neural_volatility.ipynb", 'history.history["loss"]', pictures=1)
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.slow
def test_simulated_policy_cost_matches_the_value():
    costs = "*(run.payoff.mean() for run in runs.values())"
    value, exact, idle, with_gradient_term = run_notebook(
        "optimal_control.ipynb", "solution.value", "exact", costs, pictures=1
    )
    assert value == pytest.approx(exact, rel=1e-2)
    assert with_gradient_term == pytest.approx(value, rel=1e-2)
    assert idle > 1.1 * with_gradient_term


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_stored_with_the_outputs_of_one_clean_run(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not re.search(r"Warning|\w/\w+/", "".join(output.get("text", "") for output in outputs))
