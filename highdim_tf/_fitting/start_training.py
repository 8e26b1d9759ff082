"""Fit a `StartNetwork` to estimates of u at start points of the region."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.soap import (
    WeightLayout,
    average_replicas,
    compute_direction,
    initialise_optimizer,
    update_bases,
)
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.start_network import StartNetwork
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.cost import ELEMENT_COST, OPERATION_COST, PRODUCT_COST

HIDDEN_UNITS = (48, 48, 48)
BATCH_SIZE, STEPS_PER_ROUND, LEARNING_RATE = 512, 40, 6e-3
# The network's box exceeds the range of the start points by this fraction at each end.
BOX_MARGIN = 0.02
# A step's operations, and its passes over each unit of each point.
STEP_OPERATIONS, UNIT_PASSES = 250, 3


def add_start_network(job: Job, model: ValueFunction) -> ValueFunction:
    """Return `model` with an untrained `StartNetwork`, whose output is 0."""
    equation, rng = job.engine.equation, job.create_rng("start network")
    starts = equation.sample_starts(4096, rng).astype(np.float64)
    low, high, scale = starts.min(0), starts.max(0), starts.std(0)
    widths = (equation.state_dim, *HIDDEN_UNITS)
    arrays = {
        "centre": starts.mean(0),
        "inverse_scale": 1 / np.where(high > low, scale, np.inf),
        "low": low - BOX_MARGIN * (high - low),
        "high": high + BOX_MARGIN * (high - low),
    }
    arrays |= {
        f"kernel{n}": rng.normal(0, a**-0.5, (a + 1, b))
        for n, (a, b) in enumerate(pairwise(widths))
    }
    arrays = job.engine.replicas.broadcast(arrays)
    kernels = [arrays.pop(f"kernel{n}") for n in range(len(HIDDEN_UNITS))]
    network = StartNetwork(
        dtype=equation.dtype,
        duration=model.nodes[1],
        kernels=[*kernels, np.zeros((widths[-1] + 1, 1))],
        **arrays,
    )
    return model.replace(start_network=network)


def estimate_step_work(state_dim: int) -> float:
    """Return the work of one optimizer step."""
    weight_count = sum(a * b for a, b in pairwise((state_dim, *HIDDEN_UNITS)))
    point_work = 3 * PRODUCT_COST * weight_count + UNIT_PASSES * ELEMENT_COST * sum(HIDDEN_UNITS)
    return STEP_OPERATIONS * OPERATION_COST + BATCH_SIZE * point_work


def train_start_network(
    job: Job,
    model: ValueFunction,
    starts: Array,
    labels: Array,
    step_count: int,
    rng: np.random.Generator,
) -> Arrays:
    """Minimise the squared error of `model` from `labels` at `starts`; return the new kernels."""
    engine, network, replicas = job.engine, model.start_network, job.engine.replicas
    assert network
    offset, factor = _measure_response(job, model, starts)
    # The last layer is trained in units of the labels' spread, about their mean.
    mean, square = replicas.average_workers([labels.mean(), np.mean(labels**2)])
    spread = np.sqrt(max(square - mean**2, 1e-12 * square)) or 1.0
    kernels = [kernel.astype(np.float64) for kernel in network.kernels]
    kernels[-1][-1] -= mean * kernels[-1].any()
    kernels[-1] /= spread
    columns = np.c_[starts, factor, (labels - offset - factor * mean) / spread]
    table = engine.to_device(columns, replicas.local_count)
    layout = WeightLayout(tuple((str(n), kernel.shape) for n, kernel in enumerate(kernels)))
    state, bases = initialise_optimizer(layout, engine.dtype)
    state["flat"] = layout.flatten(
        dict(zip(dict(layout.shapes), kernels, strict=True)), engine.dtype
    )
    step_count = STEPS_PER_ROUND * -(-step_count // STEPS_PER_ROUND)
    steps = np.arange(1, step_count + 1)
    rates = LEARNING_RATE * np.minimum(steps / STEPS_PER_ROUND / 2, 1 - steps / step_count)
    for round_rates in rates.reshape(-1, STEPS_PER_ROUND).astype(engine.dtype):
        job.check_deadline()
        shape = (STEPS_PER_ROUND, BATCH_SIZE)
        outputs = engine.run(
            _Regression(layout),
            Approximant(network),
            table=table,
            weights=dict(network.named_weights()),
            state=state,
            bases=bases,
            rates=round_rates,
            rows=rng.integers(len(starts) // len(table), size=shape, dtype=np.int32),
        )
        engine.cost.add(len(table) * STEPS_PER_ROUND * estimate_step_work(starts.shape[1]))
        state, bases = update_bases(layout, average_replicas(replicas, outputs), bases)
    trained = layout.unflatten(state["flat"].astype(np.float64))
    head = trained[str(len(kernels) - 1)]
    head *= spread
    head[-1] += mean
    return trained


def _measure_response(job: Job, model: ValueFunction, starts: Array) -> tuple[Array, Array]:
    """Return the offset and the factor that map the network's output to u at `starts`.

    They differ from 0 and 1 near a Dirichlet boundary, and outside the network's box.
    """
    engine, network = job.engine, model.start_network
    assert network
    unit = model.pilot_stats.g_magnitude or 1.0
    x, values = engine.to_device(starts, engine.replicas.local_count), []
    for constant in (0, unit):
        head = np.zeros_like(network.kernels[-1])
        head[-1] = constant
        probe = network.replace(kernels=[*network.kernels[:-1], head])
        values.append(
            engine.evaluate_model(model.replace(start_network=probe), 0, 1, x)["u"].values()
        )
    return values[0], (values[1] - values[0]) / unit


@dataclass(frozen=True)
class _Regression:
    """A kernel that takes one step per row of `rows`, which index `table`.

    The columns of `table` are a start point, a factor on the network's output, and the target.
    """

    layout: WeightLayout

    def __call__(
        self,
        equation: Equation,
        approximant: Approximant,
        table: Tensor,
        weights: Tensors,
        state: Tensors,
        bases: Tensors,
        rates: Tensor,
        rows: Tensor,
    ) -> Tensors:
        layout = self.layout

        def train_step(index: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
            flat = state["flat"]
            kernels = {f"kernels.{name}": each for name, each in layout.split(flat).items()}
            batch = tf.ensure_shape(
                tf.gather(table, rows[index]), [BATCH_SIZE, equation.state_dim + 2]
            )
            x, factor, target = tf.split(batch, [equation.state_dim, 1, 1], 1)
            x = tf.clip_by_value(x, weights["low"], weights["high"])
            u = approximant.bind(weights | kernels).call(x).u
            loss = tf.reduce_mean(tf.square(factor * u[:, None] - target))
            direction, moments = compute_direction(
                layout, tf.gradients(loss, flat)[0], state, bases
            )
            return index + 1, moments | {"flat": flat - rates[index] * direction}

        loop = tf.while_loop(
            lambda index, _: index < STEPS_PER_ROUND, train_step, (0, layout.ensure_shapes(state))
        )
        return dict(loop[1])
