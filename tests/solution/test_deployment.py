"""Exports under XLA, TensorFlow Lite and a session, and their warm-up requests."""

from functools import cache

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from tensorflow.core.framework.tensor_pb2 import TensorProto

import highdim_tf as hd
from highdim_tf._solution.lowering import lower_function
from highdim_tf._solution.rows import evaluate_in_equal_blocks
from tests.support import ROOT, growing_bump, solve_loosely

pytestmark = pytest.mark.filterwarnings("ignore::highdim_tf.CoverageWarning")
SLOW_CASES = (
    "format3/bermudan",
    "format3/soft_extremes",
    "format3/user_network",
    "format3_limits/boundary",
    "format3_limits/front",
    "format3_network/trained",
    "format3_regions/parameters",
    "boundary_and_event",
)
CASES = ["format2/parameters", *(pytest.param(c, marks=pytest.mark.slow) for c in SLOW_CASES)]


@cache
def load_solution(case):
    if case != "boundary_and_event":
        return hd.load(ROOT / "tests" / "fixtures" / f"{case}.hdtf")
    problem = growing_bump(
        2, dirichlet=hd.Dirichlet(hd.Box(-1, 1)), events=[hd.Event([0.5], move=lambda x: 0.9 * x)]
    )
    return solve_loosely(problem, dt=0.25, rtol=0.2)


@pytest.fixture(scope="module")
def export_case(tmp_path_factory):
    @cache
    def export(case):
        directory = tmp_path_factory.mktemp("export")
        load_solution(case).export(directory)
        return directory

    return export


def sample_inputs(solution, row_count=601):
    """Return rows of which half share a time, some lie on the nodes, and the rest are distinct."""
    domain, rng = solution._domain, np.random.default_rng(0)
    noise = rng.standard_normal((row_count, len(domain.centre)))
    state = (domain.centre + 0.3 * solution._model.diagnostics.scale * noise).astype(domain.dtype)
    t = rng.uniform(*domain.tspan, row_count).astype(domain.time_dtype)
    t[row_count // 2 :], t[: len(solution.ts)] = domain.tspan[0], solution.ts
    parameters = dict(zip(domain.parameters, state.T[domain.dim :].copy(), strict=True))
    return {"t": t, "x": state[:, : domain.dim], **parameters}


def assert_matches_solution(outputs, solution, inputs):
    expected = {"u": solution(**inputs), "grad_u": solution.gradient(**inputs)}
    for name in solution._domain.parameters:
        expected[f"du_d_{name}"] = solution.gradient(wrt=name, **inputs)
    for name, values in expected.items():
        tolerance = 1e-4 * np.abs(values).max()
        np.testing.assert_allclose(outputs[name], values, atol=tolerance, err_msg=name)
    np.testing.assert_array_equal(outputs["covered"], solution.covers(**inputs))
    if "exercise" in outputs:
        np.testing.assert_array_equal(outputs["exercise"], solution.exercise(**inputs))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_export_compiles_under_xla_with_one_time_per_row(export_case, case):
    solution, model = load_solution(case), tf.saved_model.load(export_case(case))
    inputs = sample_inputs(solution)
    compiled = tf.function(model.signatures["serving_default"], jit_compile=True)
    assert_matches_solution(compiled(**inputs), solution, inputs)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_export_converts_to_lite_with_builtin_ops(export_case, case):
    solution, keys = load_solution(case), ["serving_default", "step_1"]
    converter = tf.lite.TFLiteConverter.from_saved_model(str(export_case(case)), keys)
    interpreter = tf.lite.Interpreter(model_content=converter.convert())
    run_default, run_step = map(interpreter.get_signature_runner, keys)
    inputs = sample_inputs(solution)
    assert_matches_solution(run_default(**inputs), solution, inputs)
    inputs["t"] = inputs["t"][1]
    assert_matches_solution(run_default(**inputs | {"t": np.array(inputs["t"])}), solution, inputs)
    points = {name: value for name, value in inputs.items() if name != "t"}
    assert_matches_solution(run_step(**points), solution, inputs)


def decode_field(message, *field_numbers):
    """Return the payloads at a path of field numbers, as parsed by the protobuf library."""
    payloads = [message]
    for number in field_numbers:
        (parent,) = payloads
        fields = UnknownFieldSet(Empty.FromString(parent))
        payloads = [field.data for field in fields if field.field_number == number]
    return payloads


def test_warmup_requests_run_in_a_session(export_case):
    solution, directory = load_solution(CASES[0]), export_case(CASES[0])
    requests = []
    path = directory / "assets.extra" / "tf_serving_warmup_requests"
    for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
        assert decode_field(record, 6, 1, 1, 3) == [b"serving_default"]
        entries = [decode_field(e, 1) + decode_field(e, 2) for e in decode_field(record, 6, 1, 2)]
        requests.append(
            {k.decode(): tf.make_ndarray(TensorProto.FromString(v)) for k, v in entries}
        )
    assert [len(set(inputs["t"])) for inputs in requests] == [1, 1, 2]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(directory))
        signature = graph.signature_def["serving_default"]
        fetches = {name: port.name for name, port in signature.outputs.items()}
        responses = [
            session.run(fetches, {signature.inputs[k].name: v for k, v in inputs.items()})
            for inputs in requests
        ]
    for inputs, outputs in zip(requests, responses, strict=True):
        assert_matches_solution(outputs, solution, inputs)


def test_step_network_exports_without_a_call(tmp_path):
    solution = load_solution("format3/bermudan")
    solution.networks[1].export(tmp_path, verbose=False)
    model, x = tf.saved_model.load(tmp_path), sample_inputs(solution)["x"]
    expected = solution(solution.ts[1], x)
    np.testing.assert_allclose(model.serve(x)[:, 0], expected, atol=1e-5 * expected.max())


def test_equal_blocks_keep_the_row_order_at_any_batch_size():
    @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([None, 2])], autograph=False)
    def evaluate(t, x):
        return evaluate_in_equal_blocks(lambda t, x: {"sum": t + x}, t, x)["sum"]

    rng = np.random.default_rng(0)
    for row_count in (0, 1, 256, 257, 20_001):
        t = rng.choice(np.float32([0, 0.5, 1, np.nan]), row_count)
        x = rng.random((row_count, 2), np.float32)
        np.testing.assert_array_equal(evaluate(t, x), t[:, None] + x)


def test_lowering_preserves_values_and_gradients():
    @tf.function(autograph=False)
    def compute_nested(x):
        return tf.nn.softplus(x[:, ::-2]) * x[:, -1, None] + tf.nn.elu(x[..., 1:3])

    def compute_outputs(inputs):
        x = inputs["state"]
        value = tf.einsum("pi,ji->pj", compute_nested(x), tf.constant([[1.0, 2.0], [3.0, 5.0]]))
        value = tf.math.erf(value / 9) * tf.math.reciprocal(2 + tf.nn.relu6(x[:, :1]))
        value += (
            tf.nn.relu(x[:, 2:]) + tf.einsum("k,kp->p", tf.ones(2), tf.transpose(value))[:, None]
        )
        value *= tf.concat([x[:, :1], x[:, 3:]], -1)[None, ..., None, 1, None][0, :, 0]
        return {"value": value, "gradient": tf.gradients(value, x)[0]}

    lowered = lower_function(compute_outputs, {"state": tf.TensorSpec([None, 4])})
    original = tf.function(compute_outputs, autograph=False)
    for row_count in (1, 5):
        x = 3 * np.random.default_rng(0).standard_normal((row_count, 4), np.float32)
        expected = original({"state": x})
        for name, actual in zip(expected, lowered(*expected, state=x), strict=True):
            np.testing.assert_allclose(actual, expected[name], atol=1e-5)
    function = tf.function(lambda x: lowered("value", "gradient", state=x), autograph=False)
    graph = function.get_concrete_function(tf.TensorSpec([None, 4])).graph
    remaining = {operation.type for operation in graph.get_operations()}
    assert not {name for name in remaining if "Grad" in name or name in ("Erf", "Einsum")}
