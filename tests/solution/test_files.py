"""Saved solutions and exports."""

import copy
import json
import pickle
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from tests.support import (
    ROOT,
    growing_bump,
    growing_bump_truth,
    norm2,
    regulator,
    run_python,
    solve_loosely,
)

FIXTURES = ROOT / "tests" / "fixtures"
POINTS = (0.3 + 0.1 * np.random.default_rng(0).normal(size=(100_000, 3))).astype("float32")
TIMES = np.random.default_rng(1).random(2000, "float32")
WITHOUT_THE_PACKAGE = """
import sys, numpy as np, tensorflow as tf
sys.modules["highdim_tf"] = None
x = np.load("x.npy")
for name in sys.argv[1:]:
    model = tf.saved_model.load(name)
    signature, extra = model.signatures["serving_default"], {}
    if "rate" in signature.structured_input_signature[1]:
        extra["rate"] = tf.constant(0.4)
    many, one = (signature(t=tf.constant(0.4), x=points, **extra) for points in (x, x[:1]))
    step = model.signatures["step_1"](x=x[:1], **extra)["u"]
    rows = signature(t=np.load("t.npy"), x=x[:2000], **extra)
    many |= {"rows": rows["u"], "rows_grad": rows["grad_u"]}
    np.savez(name + ".npz", one=one["u"], one_grad=one["grad_u"], step=step, **many)
"""


class Squared(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = [keras.layers.Dense(8, "silu"), keras.layers.BatchNormalization()]
        self.last = keras.layers.Dense(1)

    def call(self, x):
        return self.last(self.stack[1](self.stack[0](x))) ** 2


@pytest.fixture(scope="module")
def solutions(bump):
    family = growing_bump(
        f=lambda u, rate: -rate * u,
        obstacle=lambda x: norm2(x) / 2,
        exercise_times=[0.4, 0.7],
        parameters={"rate": (0.2, 0.6)},
    )
    trained = hd.DeepSplitting(Squared(), maxiters=150)
    return {
        "default": (bump, {}),
        "family": (solve_loosely(family, rtol=0.1), {"rate": 0.4}),
        "network": (solve_loosely(growing_bump(), trained, dt=0.5, rtol=0.1), {}),
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::highdim_tf.CoverageWarning")
def test_export_runs_without_the_package(solutions, tmp_path):
    np.save(tmp_path / "x.npy", POINTS)
    np.save(tmp_path / "t.npy", TIMES)
    for name, (solution, _) in solutions.items():
        solution.export(tmp_path / name)
    run_python(WITHOUT_THE_PACKAGE, *solutions, cwd=tmp_path, env={"PYTHONPATH": ""})
    for name, (solution, extra) in solutions.items():
        actual = np.load(tmp_path / f"{name}.npz")
        u, gradient = solution(0.4, POINTS, **extra), solution.gradient(0.4, POINTS, **extra)
        pairs = {"u": u, "grad_u": gradient, "one": u[:1], "one_grad": gradient[:1]}
        pairs["step"] = solution(solution.ts[1], POINTS[:1], **extra)
        if extra:
            pairs["du_d_rate"] = solution.gradient(0.4, POINTS, wrt="rate", **extra)
            np.testing.assert_array_equal(
                actual["exercise"], solution.exercise(0.4, POINTS, **extra)
            )
        for key, expected in pairs.items():
            np.testing.assert_allclose(actual[key], expected, atol=1e-5, err_msg=f"{name} {key}")
        for row in (0, 543, 1999):
            t, x = TIMES[row], POINTS[row]
            assert actual["rows"][row] == pytest.approx(solution(t, x, **extra), abs=1e-5)
            gradient = solution.gradient(t, x, **extra)
            np.testing.assert_allclose(actual["rows_grad"][row], gradient, atol=1e-5)
        np.testing.assert_array_equal(actual["covered"], solution.covers(0.4, POINTS, **extra))


def evaluate_in_session(directory, **inputs):
    """Return u as TensorFlow Serving gets it: from a session, by the names in the SignatureDef."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(directory))
        ports = graph.signature_def["serving_default"]
        feeds = {ports.inputs[name].name: value for name, value in inputs.items()}
        return session.run(ports.outputs["u"].name, feeds)


@pytest.mark.slow
def test_export_keeps_the_names_of_parameters(tmp_path):
    values = {"\u03c3": 0.1, "T": 0.3, "a": 0.5, "_b": 0.7, "A": 0.9}
    rate = eval(
        "lambda u, {0}, {1}, {2}, {3}, {4}: -u * ({0} + 2*{1} + 3*{2} + 4*{3} + 5*{4}) / 9".format(
            *values
        )
    )
    problem = growing_bump(f=rate, parameters=dict.fromkeys(values, (0, 1)))
    solution = solve_loosely(problem, dt=0.5, rtol=0.2)
    solution.export(tmp_path)
    x, signatures = POINTS[:2], tf.saved_model.load(tmp_path).signatures
    given = {name: tf.constant([value] * 2) for name, value in values.items()} | {"x": x}
    for actual in (
        signatures["step_1"](**given),
        signatures["serving_default"](t=tf.fill([2], 0.5), **given),
    ):
        np.testing.assert_allclose(actual["u"], solution(0.5, x, **values), rtol=1e-5)
        for name in values:
            gradient = solution.gradient(0.5, x, wrt=name, **values)
            np.testing.assert_allclose(actual[f"du_d_{name}"], gradient, atol=1e-5)
    served = evaluate_in_session(tmp_path, t=[0, 1], x=x, **values)
    np.testing.assert_allclose(served, [solution(t, x[t], **values) for t in (0, 1)], rtol=1e-5)


@pytest.mark.slow
def test_function_with_a_loop_is_exported(tmp_path):
    problem = growing_bump(g=lambda x: tf.map_fn(norm2, x), f=None)
    solve_loosely(problem, dt=1, rtol=0.1).export(tmp_path)
    for t in (0.5, TIMES[:5]):
        served = evaluate_in_session(tmp_path, t=t, x=POINTS[:5])
        np.testing.assert_allclose(served, norm2(POINTS[:5]) + 0.75 * t, atol=0.02)


@pytest.mark.slow
def test_export_replaces_only_its_own_directories(bump, tmp_path):
    bump.export(tmp_path / "model")
    bump.export(tmp_path / "model")
    (tmp_path / "model" / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "model", tmp_path / "model" / "notes.txt"):
        with pytest.raises(ValueError, match="new or empty folder"):
            bump.export(path)
    assert (tmp_path / "model" / "notes.txt").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.filterwarnings("ignore::highdim_tf.CoverageWarning")
@pytest.mark.parametrize("name", ["default", "family", "network"])
def test_save_and_load_preserve_the_solution(solutions, tmp_path, name):
    solution, extra = solutions[name]
    solution.save(tmp_path / "new folder" / "ü.hdtf")
    loaded = hd.load(str(tmp_path / "new folder" / "ü.hdtf"))
    assert loaded._repr_html_() == solution._repr_html_()
    assert (loaded.value, loaded.error_parts) == (solution.value, solution.error_parts)
    for read in ("__call__", "gradient", "covers"):
        actual, expected = (getattr(s, read)(0.4, POINTS[:50], **extra) for s in (loaded, solution))
        np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(loaded.losses[1], solution.losses[1])


def test_save_and_load_preserve_a_solution_without_networks(tmp_path):
    solution = solve_loosely(growing_bump(), hd.MultilevelPicard(), rtol=0.1)
    solution.save(tmp_path / "point")
    for other in (hd.load(tmp_path / "point"), pickle.loads(pickle.dumps(solution))):
        assert repr(other) == repr(solution)


@pytest.mark.parametrize("name", ["default", "family", "network"])
def test_pickle_and_copy_preserve_the_solution(solutions, name):
    solution, extra = solutions[name]
    x = np.array([[0.3] * 3 + [*extra.values()]])
    u, step = solution(0.4, **extra), solution.networks[1](x)
    for other in (pickle.loads(pickle.dumps(solution)), copy.deepcopy(solution)):
        assert (repr(other), other(0.4, **extra)) == (repr(solution), u)
        assert other.networks[1] is not solution.networks[1]
        np.testing.assert_array_equal(other.networks[1](x), step)


def test_format_1_still_opens():
    """Never regenerate this file: it stands for what users have saved."""
    solution = hd.load(FIXTURES / "format1.hdtf")
    assert solution.value == pytest.approx(growing_bump_truth(1, [0.3] * 3), abs=2 * solution.error)
    expected = growing_bump_truth(0.4, POINTS[:9])
    np.testing.assert_allclose(solution(0.4, POINTS[:9]), expected, rtol=2e-3)
    np.testing.assert_allclose(
        solution.gradient(0.4, POINTS[:9]), -POINTS[:9] * expected[:, None] / 1.1, atol=0.01
    )
    assert solution.networks[0](POINTS[:9]).shape == (9, 1)


def test_format_2_still_opens():
    """Never regenerate this file. Its summary holds products of coordinates."""
    solution, (problem, p, c) = hd.load(FIXTURES / "format2.hdtf"), regulator(4, "drift")
    x = problem.x0 + 0.1 * np.eye(4)
    np.testing.assert_allclose(solution(0, x), ((x @ p) * x).sum(1) + c, rtol=3e-3)
    np.testing.assert_allclose(solution.gradient(0, x), 2 * x @ p, atol=0.03)
    np.testing.assert_allclose(solution.networks[0](x)[:, 0], solution(0, x), rtol=1e-5)


def test_corrupt_files_raise_a_descriptive_error(tmp_path):
    whole, rng = (FIXTURES / "format1.hdtf").read_bytes(), np.random.default_rng(0)
    damaged = [
        b"",
        b"value,error\n1,2\n",
        *(whole[:n] for n in rng.integers(len(whole), size=10)),
    ]
    damaged.append(whole[:5000] + bytes(20) + whole[5020:])
    for content in damaged:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match="not a saved highdim_tf solution"):
            hd.load(tmp_path / "file")
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        archive.writestr("highdim_tf.json", json.dumps({"format": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        hd.load(tmp_path / "file")


def test_failed_save_loses_nothing(bump, tmp_path, monkeypatch):
    path = tmp_path / "solution.hdtf"
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="is a folder"):
        bump.save(tmp_path)

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        bump.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_python_callbacks_cannot_be_saved(tmp_path):
    problem = growing_bump(1, g=lambda x: tf.numpy_function(np.cos, [x[:, 0]], x.dtype))
    solution = solve_loosely(problem, rtol=0.1)
    with pytest.raises(ValueError, match="its g uses the operation"):
        solution.save(tmp_path / "solution")
    with pytest.raises(ValueError, match=r"pickle.*Python callbacks"):
        pickle.dumps(solution)
    assert copy.deepcopy(solution)(0.5) == solution(0.5)
    assert not list(tmp_path.iterdir())
