"""Train the space-time network by policy iteration: rounds of fresh labels and optimizer steps.

A first training runs until the loss plateaus. Then the learning rate anneals over the plan's
rounds, whose weights are averaged, which pools the noise of their labels.
"""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import numpy as np
import tensorflow as tf

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays, Tensor
from highdim_tf._fitting import network_design as design
from highdim_tf._fitting.coordinates import find_highest_degree
from highdim_tf._fitting.coverage import compute_extremes, reduce_trained_ranges
from highdim_tf._fitting.labels import (
    Explorers,
    Labels,
    simulate_labels,
    split_label_columns,
)
from highdim_tf._fitting.optimizer import Optimizer
from highdim_tf._fitting.probes import ProbeSequence
from highdim_tf._fitting.smoothness import uses_pointwise_residual
from highdim_tf._fitting.training_plan import DENSE_SIZE, TrainingPlan, count_steps
from highdim_tf._model.design import MAX_LOW_DIM
from highdim_tf._model.network import SpaceTimeNetwork
from highdim_tf._model.time_basis import TimeBasis
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.guided_pilot import draw_pool_indices
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.replicas import Shards

# The learning rate, relative to a weight's expected magnitude; its factor per size; and its factor
# over a region, whose wider labels constrain the weights more.
LEARNING_RATE, RATE_DECAY, REGION_RATE_FACTOR = 0.014, 0.85, 1.8
# The optimizer's noise does not fall with the labels', so the learning rate falls below this
# relative error, down to the second number's fraction.
REFERENCE_ERROR, MIN_RATE_FRACTION = 0.07, 0.1
# The decay time of a defect's weight in earlier labels, as a fraction of the horizon: long while
# information from g must propagate, then shorter, for labels of lower variance.
EARLY_DECAY_TIME, LATE_DECAY_TIME = 3.0, 0.6
# The loss has plateaued once a round leaves the first fraction of it, and the amplitude changes by
# less than the second.
CONVERGED_LOSS_RATIO, AMPLITUDE_TOLERANCE = 0.75, 0.15
# The amplitude scales the steps, so diverging paths may raise it only by this factor per round.
MAX_GROWTH = 2
# The minimum number of rounds before averaging from a cold start, and the maximum.
MIN_ROUNDS, MAX_ROUNDS = 3, 16
# One path in this many starts anywhere in the pilot's pool, and the others up to this fraction as
# far from x0.
EXPLORER_STRIDE, JITTER = 4, 0.5
# Exploration paths restart about this often; otherwise a control would empty the tails at later
# times.
RESTARTS_PER_EXPLORER = 4
# If a control takes the paths this many standard deviations away, training restarts with a new
# standardisation, at most this many times.
MAX_DEVIATION, MAX_RESTARTS = 2.5, 4
# A long training shortens its schedule to this fraction of the remaining budget, which leaves the
# rest to the estimator. A pointwise residual needs far less than the defects do.
MAX_WORK_FRACTION, POINTWISE_WORK_FRACTION = 0.6, 0.9
# From size 1 on, the hidden layers stop at this fraction of the schedule. Only the later weights
# are averaged, since u is not linear in those of the hidden layers.
AVERAGING_START = 0.5
# The work of compiling a long training's steps.
COMPILATION_WORK = 3.0
# The constants at each time are fitted to the labels of this many rounds.
SHIFT_ROUNDS = 5
# Without a control, probes repay their cost only if a path completes their basis this many times.
MIN_PROBE_CYCLES = 2
# Over a region, the weight of an exploration path's labels in the loss.
EXPLORER_WEIGHT = 0.1


def set_network_grid(
    job: Job, model: ValueFunction, nodes: Array, polynomials: int
) -> ValueFunction:
    """Return `model` with time modes and a time basis on `nodes`."""
    equation, kinked = job.engine.equation, model.diagnostics.kinked
    assert model.progress
    modes = design.build_time_modes(equation, nodes, polynomials, kinked, model.progress.stiffness)
    return model.replace(
        body=model.body.replace(modes=modes, shifts=np.zeros(len(nodes))),
        time_basis=TimeBasis.from_nodes(equation, nodes, kinked=kinked),
    )


def _mask_explorers(path_count: int) -> Array:
    return np.arange(path_count) % EXPLORER_STRIDE == 0


class NetworkTraining:
    """One training run. Each device trains on its own paths; weights are averaged every round."""

    def __init__(
        self, job: Job, pilot: PilotRun, start: ValueFunction, size: int, label: str
    ) -> None:
        self.job, self.engine, self.equation, self.pilot = job, job.engine, pilot.equation, pilot
        self.rng, replicas = job.create_rng(label, "network"), job.engine.replicas
        grid = design.make_graded_grid(self.equation, count_steps(size, len(pilot.nodes) - 1))
        device_count = replicas.local_count * replicas.worker_count
        self.plan = TrainingPlan.from_size(
            size, len(grid) - 1, self.equation.state_dim, device_count
        )
        assert start.progress
        self.progress = start.progress
        self.polynomials = max(self.plan.polynomials, self.progress.polynomials)
        assert isinstance(start.body, SpaceTimeNetwork)
        degree = max(self.plan.degree, start.body.degree)
        body = start.body.replace(degree=degree, powers=design.build_ridge_powers(degree))
        self.model = set_network_grid(job, start.replace(body=body), grid, self.polynomials)
        self.is_first_training = self.progress.size is None
        self.may_restart = self.equation.has_gradient_term and self.progress.restarts < MAX_RESTARTS
        self.blocks, self.importance = self.progress.blocks, start.diagnostics.importance
        self.amplitude, self.has_left_region = self.progress.amplitude, False
        self.recent_labels: deque[Labels] = deque(maxlen=SHIFT_ROUNDS)

    def run(self) -> Arrays:
        """Train, and return the weights and the fields of `TrainingProgress` that changed."""
        self._initialise()
        if self.is_first_training and (trajectories := self.progress.trajectories):
            labels = self._simulate_labels(np.inf, trajectories.get_costate)
            self.amplitude = self._measure_amplitude(labels)
            self.recent_labels.append(labels)
            self.optimizer.run_round(labels, LEARNING_RATE, self.amplitude)
        if self.is_first_training or self.optimizer.solves_last_layer:
            self._train_to_convergence()
        if self.optimizer.solves_last_layer:
            self._refine_last_layer()
        elif not self._is_interrupted:
            self._anneal()
        progress = {
            "has_left_region": self.has_left_region,
            "amplitude": self.amplitude,
            "losses": self.optimizer.losses,
            "polynomials": self.polynomials,
        }
        progress |= {
            "grid": self.model.nodes,
            "ranges": self._measure_ranges(self.recent_labels[-1]),
        }
        progress["shifts"] = self._measure_shifts()
        return self.optimizer.weights | {name: np.array(each) for name, each in progress.items()}

    def _train_to_convergence(self) -> None:
        """Run at least `MIN_ROUNDS` rounds, until the loss and the amplitude plateau."""
        optimizer, losses = self.optimizer, self.optimizer.losses
        while not self._is_interrupted:
            old_amplitude, labels = self.amplitude, self._refresh_labels(EARLY_DECAY_TIME)
            optimizer.run_round(labels, self._rate, self.amplitude)
            if optimizer.try_unfreezing() or len(losses) < MIN_ROUNDS:
                continue
            is_steady = abs(math.log(old_amplitude / self.amplitude)) < AMPLITUDE_TOLERANCE
            has_plateaued = losses[-1] > self._converged_loss_ratio * losses[-2]
            if (is_steady and has_plateaued) or len(losses) >= MAX_ROUNDS:
                return

    def _refine_last_layer(self) -> None:
        """Run the plan's rounds for the last layer alone, with pooled labels."""
        optimizer = self.optimizer
        solver = optimizer.create_last_layer(self.amplitude)
        for _ in range(self.plan.rounds):
            if not self._is_interrupted:
                labels = self._refresh_labels(LATE_DECAY_TIME)
                optimizer.losses.append(optimizer.solve_last_layer(solver, labels))

    def _anneal(self) -> None:
        """Lower the learning rate over the plan's rounds, or the budget, and average the weights.

        Each round's steps run in a thread, while the next round's labels are simulated.
        """
        job, optimizer, plan, start = self.job, self.optimizer, self.plan, self.job.spent_fraction
        job.engine.cost.add(COMPILATION_WORK * plan.uses_xla)
        is_pointwise = uses_pointwise_residual(self.equation, self.model)
        work_fraction = POINTWISE_WORK_FRACTION if is_pointwise else MAX_WORK_FRACTION
        allowance = max(work_fraction * (1 - start), 1e-9)
        labels, fraction, round_count = self._refresh_labels(LATE_DECAY_TIME), 0.0, 0
        total, averaged_count = np.zeros(len(optimizer.flat)), 0
        with ThreadPoolExecutor(1) as executor:
            while fraction < 1:
                rate = self._rate * (1 - fraction)
                hidden_factor = max(1 - fraction / AVERAGING_START, 0) if plan.size else 1
                steps = executor.submit(
                    optimizer.prepare_round(labels, rate, self.amplitude, hidden_factor)
                )
                round_count += 1
                fraction = max(
                    round_count / plan.rounds, min((job.spent_fraction - start) / allowance, 1)
                )
                if fraction < 1:
                    labels = self._refresh_labels(LATE_DECAY_TIME)
                optimizer.finish_round(steps.result())
                if optimizer.try_unfreezing() and not plan.uses_xla:
                    self._train_to_convergence()
                    return self._anneal()
                if fraction > AVERAGING_START or not plan.size:
                    total, averaged_count = total + optimizer.flat, averaged_count + 1
                if self._is_interrupted:
                    break
        # A timeout may end the schedule before the averaging starts.
        if averaged_count:
            optimizer.assign(total / averaged_count)

    def _refresh_labels(self, decay_time: float) -> Labels:
        labels = self._simulate_labels(decay_time)
        self.recent_labels.append(labels)
        self.amplitude = min(self._measure_amplitude(labels), MAX_GROWTH * self.amplitude)
        self.has_left_region = self.may_restart and self._measure_deviation(labels) > MAX_DEVIATION
        return labels

    @property
    def _is_interrupted(self) -> bool:
        self.job.check_deadline()
        return bool(self.optimizer.losses) and (self.has_left_region or self.job.is_out_of_time)

    @property
    def _rate(self) -> float:
        losses = self.optimizer.losses if self.optimizer.losses else self.progress.losses
        relative_error = math.sqrt(losses[-1]) / self.amplitude if len(losses) else math.inf
        return float(
            LEARNING_RATE
            * RATE_DECAY**self.plan.size
            * (REGION_RATE_FACTOR if self.equation.is_region else 1)
            * np.clip(relative_error / REFERENCE_ERROR, MIN_RATE_FRACTION, 1)
        )

    @property
    def _converged_loss_ratio(self) -> float:
        """The loss ratio per round that counts as a plateau.

        A quadratic form needs as many paths as it has rows, so a large one converges slowly.
        """
        exponent = min(self.plan.paths / self.equation.state_dim, 1)
        return float(CONVERGED_LOSS_RATIO ** (1 if self.optimizer.frozen else exponent))

    def _initialise(self) -> None:
        """Grow the weights to the plan's shapes, and create the optimizer."""
        equation, body = self.equation, self.model.body
        assert isinstance(body, SpaceTimeNetwork)
        fresh = design.initialise_weights(
            self.blocks,
            self.importance,
            body.modes.shape[1],
            self.plan.units,
            body.degree,
            self.rng,
        )
        old = {name: getattr(body, name) for name in design.TRAINED_WEIGHTS}
        weights = self.engine.replicas.broadcast(design.embed_weights(old, fresh))
        frozen: tuple[str, ...] = ()
        is_quadratic = find_highest_degree(equation) == 2 or weights["quadratic"].any()
        if equation.state_dim > MAX_LOW_DIM and not is_quadratic:
            has_dense = self.plan.size >= DENSE_SIZE or not self.progress.trusts_gradients
            frozen = ("quadratic", *design.DENSE_WEIGHTS * (not has_dense))
        self.optimizer = Optimizer(
            self.engine, self.model, weights, frozen, self.plan, self._weight_rows(), self.rng
        )

    def _weight_rows(self) -> Array:
        """Return the labels' weights, `[step, path]`.

        A region's error depends mostly on the main paths, and on each step by its length.
        """
        is_exploring = _mask_explorers(self.plan.paths)
        weights = np.outer(np.diff(self.model.nodes), np.where(is_exploring, EXPLORER_WEIGHT, 1))
        return weights / weights.mean() if self.equation.is_region else np.ones_like(weights)

    def _simulate_labels(
        self,
        decay_time: float,
        costate: Callable[[float, Shards], Shards] | None = None,
    ) -> Labels:
        """Simulate one round of paths, and return their labels for the decay time `decay_time`."""
        equation, local, pilot = self.equation, self.engine.replicas.local_count, self.pilot
        count, dim = local * self.plan.paths, equation.dim
        starts = equation.sample_starts(count, self.rng)
        pool = pilot.pool[draw_pool_indices(pilot, len(pilot.pool), 0, count, self.rng), :dim]
        if equation.problem.x0_sample is None:
            starts[:, :dim] += JITTER * self.rng.random((count, 1)) * (pool - starts[:, :dim])
        is_exploring = _mask_explorers(count)
        starts[is_exploring, :dim] = pool[is_exploring]
        explorers = Explorers(
            tf.constant(pilot.pool),
            is_exploring * RESTARTS_PER_EXPLORER / len(self.model.nodes),
            pilot,
        )
        x = self.engine.to_device(starts, local)
        decay_time *= equation.horizon
        step_count = len(self.model.nodes) - 1
        has_probes = MIN_PROBE_CYCLES * equation.diffusion.noise_dim <= step_count
        has_probes |= equation.has_gradient_term
        probes = ProbeSequence(self.engine, x, step_count, self.rng) if has_probes else None
        return simulate_labels(
            self.engine,
            self.model,
            self.model.nodes,
            x,
            decay_time,
            self.amplitude,
            self.rng,
            explorers,
            costate,
            probes,
        )

    def _measure_amplitude(self, labels: Labels) -> float:
        """Estimate from `labels` how much u varies over the paths, with outliers clipped."""
        replicas, is_valid = self.engine.replicas, np.isfinite(labels.gradient_norms)
        if replicas.sum_workers(is_valid.mean(1).min() < 0.5):
            raise DivergenceError(
                "u or f reached NaN or infinity on the training paths. If the solution blows up, "
                "shorten tspan; otherwise check that f is finite for all u, or use a smaller dt."
            )
        magnitudes = labels.gradient_norms
        if not self.progress.trusts_gradients:
            magnitudes = np.maximum(
                magnitudes, np.abs(labels.values - np.nanmean(labels.values, 1)[:, None])
            )
        magnitudes = magnitudes[is_valid]
        mean_square = np.mean(
            np.minimum(magnitudes, np.quantile(magnitudes, 0.98)) ** 2
        ) or np.mean(magnitudes**2)
        return float(np.sqrt(replicas.average_workers(mean_square))) or float(
            np.finfo(self.engine.dtype).eps
        )

    def _measure_shifts(self) -> Array:
        """Return the mean difference of the recent labels from the model at each node.

        The loss ignores it, and the time modes can represent only part of it.
        """
        engine, nodes, state_dim = self.engine, self.model.nodes, self.equation.state_dim
        tables = [each.table for each in self.recent_labels]
        output_name = "continuation" if self.model.is_american else "u"
        sums = np.zeros((len(nodes), 2))
        for index, path_weights in enumerate(self.optimizer.row_weights):
            steps = (engine.replicas.map_shards(itemgetter(index), table) for table in tables)
            rows = engine.replicas.map_shards(lambda *parts: tf.concat(parts, 0), *steps)
            x = engine.replicas.map_shards(lambda shard: shard[:, :state_dim], rows)
            u = engine.evaluate_model(self.model, nodes[index], 1, x)[output_name].values()
            labels = split_label_columns(self.equation, rows.values())
            weights = labels["weight"][:, 0] * np.resize(path_weights, len(u))
            sums[index] = weights @ finite_or_zero(labels["u"][:, 0] - u), weights.sum()
        sums = engine.replicas.sum_workers(sums)
        return np.asarray(sums[:, 0] / sums[:, 1].clip(1e-300))

    def _measure_deviation(self, labels: Labels) -> float:
        """Return the largest RMS of a standardised coordinate over the paths."""
        replicas, features = self.engine.replicas, self.model.features

        def squares(table: Tensor) -> Tensor:
            return tf.reduce_mean(
                tf.square(features.standardise(table[:, :, : self.equation.state_dim])), [0, 1]
            )

        total = replicas.sum_shards(replicas.map_shards(squares, labels.table))
        return math.sqrt(total.max() / (replicas.local_count * replicas.worker_count))

    def _measure_ranges(self, labels: Labels) -> Array:
        """Return the features' ranges: `[step, main or all paths, low or high, feature]`."""
        engine, state_dim = self.engine, self.equation.state_dim
        each, step_count = engine.replicas.map_shards, len(self.model.nodes) - 1
        x = each(lambda table: tf.reshape(table[:, :, :state_dim], [-1, state_dim]), labels.table)
        by_step = each(
            lambda part: tf.split(part, step_count), engine.build_design(self.model, x)["features"]
        )
        is_main = ~_mask_explorers(self.plan.paths)

        def ends(features: Tensor) -> Tensor:
            is_valid = np.isfinite(features).all(1)
            return compute_extremes(features, [1.0 * (is_valid & mask) for mask in (is_main, True)])

        return np.array(
            [
                reduce_trained_ranges(engine.replicas, each(ends, shards))
                for shards in zip(*by_step, strict=True)
            ]
        )
