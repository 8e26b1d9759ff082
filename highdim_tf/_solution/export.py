"""Write a solution as a SavedModel that needs only TensorFlow."""

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import files
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._model.time_basis import LocalTimeBasis
from highdim_tf._solution import input_names
from highdim_tf._solution.lowering import lower_function
from highdim_tf._solution.rows import evaluate_in_equal_blocks
from highdim_tf._solution.storage import check_portable
from highdim_tf._solution.surface import Domain, Surface
from highdim_tf._solution.warmup import write_warmup_requests

# TensorFlow Serving ignores files under assets.extra that it does not know.
MARKER = "assets.extra/highdim_tf"
OUTPUTS = ("u", "gradient", "covered", "policy", "stop")


def export_surface(surface: Surface, ts: Array, path: str | os.PathLike[str]) -> None:
    export_surfaces({"": surface}, ts, path)


def export_surfaces(surfaces: dict[str, Surface], ts: Array, path: str | os.PathLike[str]) -> None:
    """Export `surfaces` over one domain, by component name. The key "" adds no output prefix."""
    for surface in surfaces.values():
        check_portable(surface.model, "export")
    write_saved_model(
        path,
        ["t", "x", *surface.domain.parameters],
        partial(_build_module, surfaces, ts),
        _create_warmup_requests(surface.domain),
    )


def write_saved_model(
    path: str | os.PathLike[str],
    names: list[str],
    build_module: Callable[[dict[str, str]], tuple[tf.Module, dict[str, Any]]],
    warmup_requests: list[Arrays],
) -> None:
    """Replace `path` by the module and signatures that `build_module` returns.

    Its argument maps each of the input `names` to the name that its `TensorSpec` must have.
    """
    target = files.resolve_path("path", path)
    if not _is_replaceable(target):
        raise ValueError(
            f"path {target} holds more than a highdim_tf export; give a new or empty folder."
        )
    node_names = input_names.make_placeholder_names(names)
    module, signatures = build_module(node_names)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    with files.replace_directory(target, last_file=input_names.GRAPH_FILE) as staging_directory:
        tf.saved_model.save(module, staging_directory, signatures, options)
        input_names.restore_names(staging_directory, node_names)
        write_warmup_requests(staging_directory, warmup_requests)
        listing = sorted({*files.list_recursively(staging_directory), MARKER})
        files.write_atomically(
            files.gfile.join(staging_directory, MARKER), "\n".join(listing).encode()
        )


@files.translate_file_errors()
def _is_replaceable(target: str) -> bool:
    """Return whether `target` is absent, or holds only files that an earlier export listed."""
    if not files.gfile.isdir(target):
        return not files.gfile.exists(target)
    entries = set(files.list_recursively(target))
    manifest = (
        files.read_bytes(files.gfile.join(target, MARKER)).decode() if MARKER in entries else ""
    )
    return entries <= set(manifest.splitlines())


def _flatten_outputs(outputs: dict[str, Tensors]) -> Tensors:
    """Key each output `<component>_<name>`, or `<component>.<name>` where that is ambiguous."""
    if "" in outputs:
        return outputs[""]
    pairs = [(component, name) for component, tensors in outputs.items() for name in tensors]
    counts = Counter(map("_".join, pairs))
    return {
        ("_" if counts["_".join(pair)] == 1 else ".").join(pair): outputs[pair[0]][pair[1]]
        for pair in pairs
    }


def _create_warmup_requests(domain: Domain) -> list[Arrays]:
    """Return inputs at the centre of `domain` that run each branch of the default signature.

    Every input has a batch axis, which a server with batching enabled requires.
    """
    start, end = domain.tspan
    requests = []
    for times in ([start], [start, start], [start, end]):
        state = np.tile(np.array(domain.centre, domain.dtype), (len(times), 1))
        inputs = {"t": np.array(times, domain.time_dtype), "x": state[:, : domain.dim]}
        requests.append(inputs | dict(zip(domain.parameters, state.T[domain.dim :], strict=True)))
    return requests


def _cast_time_layers(surface: Surface) -> Surface:
    """Return a copy of `surface` that computes with times in the dtype of the input t."""
    model, dtype = surface.model.copy(), surface.domain.time_dtype
    if dtype != "float64":
        model = model.replace(time_basis=LocalTimeBasis.from_basis(model.time_basis, dtype))
        if model.edge:
            model.edge.assign(clock=model.edge.clock.astype(dtype))
    return Surface(model, surface.domain)


def _trace_surface(surface: Surface) -> Traced:
    """Return the graph of `surface.evaluate`, whose inputs are `time`, `state` and the weights."""
    domain = surface.domain
    specs = {name: tf.TensorSpec(a.shape, a.dtype) for name, a in surface.model.arrays.items()}
    specs["time"] = tf.TensorSpec([], domain.time_dtype)
    specs["state"] = tf.TensorSpec([None, len(domain.centre)], domain.dtype)

    def evaluate(inputs: Tensors) -> Tensors:
        results = surface.evaluate(inputs, inputs["time"], inputs["state"], True)
        return {name: results[name] for name in OUTPUTS if name in results}

    return lower_function(evaluate, specs)


def _build_module(
    surfaces: dict[str, Surface], ts: Array, nodes: dict[str, str]
) -> tuple[tf.Module, dict[str, Any]]:
    """Return the module that owns the variables, and its signatures.

    `nodes` maps each input's name to that of its graph node.
    """
    domain, module = next(iter(surfaces.values())).domain, tf.Module()
    surfaces = {component: _cast_time_layers(surface) for component, surface in surfaces.items()}
    models = {component: surface.model.copy() for component, surface in surfaces.items()}
    for model in models.values():
        model.build()
    module.weights = [variable.value for model in models.values() for variable in model.weights]

    def append_parameters(x: Tensor, *parameters: Tensor) -> Tensor:
        columns = [tf.reshape(value, [-1, 1]) + tf.zeros_like(x[:, :1]) for value in parameters]
        state = tf.concat([x, *columns], 1) if columns else x
        return tf.ensure_shape(state, [None, len(domain.centre)])

    graphs = {component: _trace_surface(surface) for component, surface in surfaces.items()}

    def evaluate(t: Tensor, state: Tensor) -> Tensors:
        outputs = {}
        for component, graph in graphs.items():
            values = graph(*graph.outputs, time=t, state=state, **models[component].tensors)
            outputs[component] = name_outputs(dict(zip(graph.outputs, values, strict=True)))
        return _flatten_outputs(outputs)

    def name_outputs(results: Tensors) -> Tensors:
        gradient = results["gradient"]
        outputs = {
            "u": results["u"],
            "grad_u": gradient[:, : domain.dim],
            "covered": results["covered"],
        }
        outputs |= {
            f"du_d_{name}": gradient[:, domain.dim + i] for i, name in enumerate(domain.parameters)
        }
        outputs |= {"policy": results["policy"]} if "policy" in results else {}
        return outputs | ({"exercise": results["stop"]} if "stop" in results else {})

    evaluate_at_one_time = tf.function(evaluate, autograph=False)

    def bind_time(t: float) -> Callable[..., Tensors]:
        def evaluate_step(*inputs: Tensor) -> Tensors:
            state = append_parameters(*inputs)
            # With a constant t, the TensorFlow Lite converter folds products with 0 into constants
            # of the wrong shape. It cannot fold this zero.
            zero = tf.cast(tf.minimum(tf.shape(state)[0], 0), domain.time_dtype)
            return dict(evaluate_at_one_time(zero + t, state))

        return evaluate_step

    def serve(t: Tensor, *inputs: Tensor) -> Tensors:
        times, state = tf.reshape(t, [-1]), append_parameters(*inputs)

        def per_row() -> Tensors:
            row_times = tf.broadcast_to(times, tf.shape(state)[:1])
            return evaluate_in_equal_blocks(evaluate, row_times, state)

        return dict(
            tf.cond(tf.size(times) == 1, lambda: evaluate_at_one_time(times[0], state), per_row)
        )

    def trace_signature(function: Callable[..., Tensors], specs: list[Any]) -> Any:
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    # t and each parameter are one number or one per point, so their ranks are left open.
    shapes, dtypes = {"x": [None, domain.dim]}, {"t": domain.time_dtype}
    time, *points = (
        tf.TensorSpec(shapes.get(name), dtypes.get(name, domain.dtype), node)
        for name, node in nodes.items()
    )
    signatures = {"serving_default": trace_signature(serve, [time, *points])}
    signatures |= {
        f"step_{index}": trace_signature(bind_time(t), points) for index, t in enumerate(ts)
    }
    module.ts = tf.Variable(ts, trainable=False)
    return module, signatures
