"""Deep splitting's backward pass: fit u at each time step from the step after it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Array, Arrays, Tensors
from highdim_tf._fitting.coverage import reduce_trained_ranges
from highdim_tf._fitting.paths import TrainingPaths
from highdim_tf._fitting.splitting import END_OUTPUTS
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._simulation import scheme
from highdim_tf._simulation.replicas import Shards

# If more than this fraction of the predictor's values is negative, u changes sign.
MAX_NEGATIVE_FRACTION = 0.02
# Unstable corrections whose square is this many times u's indicate a step across a pole.
MAX_UNSTABLE_CORRECTION = 4
# A step's operations and passes over the paths, in addition to simulation, evaluations and sums.
STEP_OPERATIONS, STEP_PASSES = 300, 150
Kernel = Callable[..., Tensors]


class NotPositiveError(Exception):
    """u changes sign, so its logarithm cannot be modelled."""


class Step:
    """Runs a fitter's kernels for step n, and checks their totals.

    The kernels wrap `splitting.compute_predictor` and `splitting.compute_row_weights`,
    `splitting.compute_corrector`, and `splitting.compute_loss`.
    """

    def __init__(self, sweep: Sweep, n: int) -> None:
        self.engine, self.model, self.paths, self.n = sweep.job.engine, sweep.model, sweep.paths, n
        self.order, self.rng = sweep.order, sweep.job.create_rng(sweep.label, n)
        self.start, self.end = self.model.nodes[n : n + 2]
        self.h, self.x = self.end - self.start, self.paths.step_starts[n].x
        self.noise = self.paths.sample_noise(n)
        self.shared_inputs: dict[str, Any] = {"x": self.x, "main": self.paths.main}
        self.shared_inputs["rule"] = scheme.make_rule(self.h, self.order)
        if (control := self.paths.step_starts[n].control) and self.order == 2:
            # These paths move so fast that x is outside the next step's training region.
            self.shared_inputs["control"] = control
        elif self.engine.equation.has_gradient_term and self.order == 2:
            # Stepping along the drift that the gradient term implies keeps that term stable.
            step_end = self.engine.evaluate_model(self.model, self.end, -1, self.x, self.rng)
            self.shared_inputs["control"] = step_end.get("control")

    def run_predictor(self, kernel: Kernel, **arguments: Any) -> tuple[dict[str, Shards], float]:
        """Run the predictor `kernel`, and return its outputs and the number of usable rows."""
        engine, x, substeps = self.engine, self.x, self.paths.substeps
        for name, sign in (("forward", 1), ("mirrored", -1)):
            arguments[name] = engine.prepare_step(self.noise, (0, substeps), substeps, sign)
        antithetic_rows = Shards(np.empty((2 * shard.shape[0], 0)) for shard in x)

        arguments |= engine.prepare_evaluation(self.model, self.end, -1, antithetic_rows, self.rng)
        outputs = engine.run(kernel, self.model.approximant, **self.shared_inputs, **arguments)
        engine.count_model(self.model, x.size, 1)
        engine.cost.add(operations=len(x) * STEP_OPERATIONS, elements=x.size * STEP_PASSES)
        sum_of_squares, usable_count, negative_count = engine.replicas.sum_shards(outputs["totals"])
        self._require_finite(sum_of_squares, self.end)
        if (
            self.model.log_link
            and negative_count > MAX_NEGATIVE_FRACTION * x.size * engine.replicas.worker_count
        ):
            raise NotPositiveError
        return outputs, usable_count

    def run_corrector(
        self, kernel: Kernel, predicted: dict[str, Shards], **arguments: Any
    ) -> dict[str, Shards]:
        """Run the corrector `kernel`, and raise `DivergenceError` if the step is unstable."""
        engine = self.engine
        arguments |= engine.prepare_evaluation(self.model, self.start, 1, self.x, self.rng)
        arguments["predicted"] = {
            k: predicted.get(k) for k in (*END_OUTPUTS, "guess", "weight", "bins")
        }
        outputs = engine.run(kernel, self.model.approximant, **self.shared_inputs, **arguments)
        target_squares, u_squares, *unstable = engine.replicas.sum_shards(outputs["totals"])
        self._require_finite(target_squares, self.start)
        # Where u grows fast, the corrector can step over a pole and land on a finite branch.
        if self.order == 2 and sum(unstable) > MAX_UNSTABLE_CORRECTION * u_squares:
            raise DivergenceError(
                "u grows too fast for the time step near t = "
                f"{engine.equation.to_user_time(self.start):g}. If the solution blows up there, "
                "shorten tspan; otherwise use a smaller dt."
            )
        return outputs

    def build_report(self, predicted: dict[str, Shards], loss: dict[str, Shards]) -> Arrays:
        """Return the final loss, the residual variance on main paths, and the features' ranges."""
        replicas = self.engine.replicas
        total, total_weight, main_loss = replicas.sum_shards(loss["totals"])
        self._require_finite(main_loss, self.start)
        return {
            "losses": np.array([total / total_weight]),
            "scatter": np.array(main_loss / (self.paths.is_main.sum() * replicas.worker_count)),
            "ranges": reduce_trained_ranges(replicas, predicted["extremes"]),
        }

    def _require_finite(self, squares: Array, s: float) -> None:
        engine = self.engine
        # Close to the largest float, the next sum or product would overflow.
        if not np.sqrt(squares) < np.finfo(engine.dtype).max ** 0.9:
            raise DivergenceError(
                f"u or f reached NaN or infinity near t = {engine.equation.to_user_time(s):g}. If "
                "the solution blows up there, shorten tspan; otherwise check that f is finite for "
                "all u, or use a smaller dt or learning rate."
            )


class Fitter(Protocol):
    def fit(self, step: Step) -> Arrays:
        """Set the model's weights at that step, and return `step.build_report`."""


@dataclass
class Sweep:
    """One backward pass of `fitter` over all time steps, with a checkpoint after each."""

    job: Job
    model: ValueFunction
    paths: TrainingPaths
    fitter: Fitter
    order: int
    label: str

    def run(self) -> None:
        results: list[Arrays] = []
        for n in reversed(range(len(self.model.nodes) - 1)):
            self.job.check_deadline()
            result = self.job.run_checkpointed(f"{self.label}-step{n}", self._fit_step, n)
            self.model.body.set_step(n, result)
            self.job.monitor.report_step(self.model, n, result["losses"])
            results.append(result)
        results.reverse()
        diagnostics = self.model.diagnostics
        diagnostics.losses = [result["losses"] for result in results]
        diagnostics.ranges = np.stack([result["ranges"] for result in results])
        diagnostics.scatter = float(np.sum([result["scatter"] for result in results]))

    def _fit_step(self, n: int) -> Arrays:
        return self.fitter.fit(Step(self, n)) | self.model.body.get_step(n)
