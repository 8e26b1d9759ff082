"""The result of solving a `DensityProblem`."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.accuracy import Estimate
from highdim_tf._core.errors import CoverageWarning
from highdim_tf._core.stats import SolveStats
from highdim_tf._core.types import Array, UserFunction
from highdim_tf._density import plots
from highdim_tf._density.completion import DensityCompletion
from highdim_tf._density.evaluation import evaluate_models, export_models
from highdim_tf._density.history import History
from highdim_tf._density.model import DensityModel
from highdim_tf._density.record import DensityRecord, pack_record
from highdim_tf._density.snapshot import Replicates, Snapshot
from highdim_tf._equation.clock import TIME_TOLERANCE
from highdim_tf._solution import storage
from highdim_tf._solution.evaluation import MAX_UNCOVERED_FRACTION

# A call with more distinct times than this interpolates between the fitted ones.
MAX_FITTED_TIMES = 16


class DensitySolution:
    """The density p(t, x) of a population, with its mass and moments. `t` defaults to t1.

    Attributes:
        converged: Whether the mass, mean and covariance at t1 met their tolerances.
        message: If not, what limits them and the remedy.
        seconds: How long the solve took.
        stats: What ran, and why.
    """

    def __init__(self, record: DensityRecord, completion: DensityCompletion | None = None) -> None:
        self._record, self._completion, self._lock = record, completion, threading.RLock()
        self.message, self.converged = record.message, not record.message
        self.seconds = record.seconds
        self.stats: SolveStats = record.stats

    @property
    def ts(self) -> Array:
        """The times of `density_error`, a saved file and an export; one for a steady state."""
        return np.array(self._record.ts)

    @property
    def growth_rate(self) -> Estimate:
        """For an infinite span, the limit of d log(mass)/dt: the principal eigenvalue."""
        record = self._record
        if record.growth_rate is None:
            raise ValueError("growth_rate needs tspan=(0, np.inf); use log_mass(t) over this span.")
        value, error = record.growth_rate
        return Estimate(value, error, error <= record.atol + record.rtol * abs(value))

    @property
    def density_error(self) -> float | None:
        """A 95% bound on the RMS error of log p, the worst over `ts` after t0.

        It is None if p has no density.
        """
        models = [self._get_model(t) for t in self._record.ts[1:] or self._record.ts]
        return max(model.error for model in models if model) if all(models) else None

    def mass(self, t: float | None = None) -> Estimate:
        """Return the integral of p."""
        value, error, converged = self.log_mass(t)
        with np.errstate(all="ignore"):
            return Estimate(
                float(np.exp(value)), float(np.exp(value + np.log(np.expm1(error)))), converged
            )

    def log_mass(self, t: float | None = None) -> Estimate:
        """Return the log of the mass, which for a filter is the log likelihood of the data."""
        if not self._record.has_finite_mass:
            raise ValueError(
                f"The mass has no finite, positive limit that the solve can confirm: its growth "
                f"rate is {self.growth_rate.value:.4g} +- {self.growth_rate.error:.2g}. Use "
                "growth_rate, or a finite tspan."
            )
        return self._estimate_moment("log_mass", t)

    def mean(self, t: float | None = None) -> Estimate:
        """Return the mean of x under p / mass, `[d]`."""
        return self._estimate_moment("mean", t)

    def covariance(self, t: float | None = None) -> Estimate:
        """Return the covariance of x under p / mass, `[d, d]`."""
        return self._estimate_moment("covariance", t)

    def expectation(self, function: UserFunction, t: float | None = None) -> Estimate:
        """Return the mean under p / mass of `function(x)`, which maps `[n, d]` to `[n, ...]`.

        The tolerance is `atol + rtol *` the function's root mean square.
        """
        checks.check_callable("function", function)

        def measure(snapshot: Snapshot) -> tuple[Array, Array, float]:
            fine, scale, is_constant = self._average(function, snapshot.fine)
            result = snapshot.measure(fine, self._average(function, snapshot.coarse)[0])
            # Equal values say nothing of where no particle went, unless all are at one point.
            is_unbounded = is_constant & snapshot.covariance.value.any()
            error = np.where(is_unbounded, np.inf, result.error)
            return result.value, error, self._record.atol + self._record.rtol * scale

        return self._estimate(measure, t)

    def sample(self, count: int, t: float | None = None, seed: int | None = None) -> Array:
        """Return `[count, d]` draws from p / mass: a resample of the particles."""
        count = checks.check_integer("count", count, minimum=0)
        rng = np.random.default_rng(
            None if seed is None else checks.check_integer("seed", seed, minimum=0)
        )
        x, weights = self._get_particles(t)
        return np.asarray(x[rng.choice(len(x), count, p=weights)])

    def __call__(self, t: Any, x: Any) -> Any:
        """Return p in float64 at points `[..., d]`. Tensors in give tensors out."""
        values = self._evaluate("log_density", t, x)
        return tf.exp(values) if tf.is_tensor(values) else np.exp(values)

    def log_density(self, t: Any, x: Any) -> Any:
        """Return log p at points `[..., d]`. `t` is one number, or one per point."""
        return self._evaluate("log_density", t, x)

    def covers(self, t: Any, x: Any) -> Any:
        """Return whether each point lies where `density_error` describes log p."""
        return self._evaluate("covered", t, x)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `load` opens without the problem's functions."""
        storage.write_archive(pack_record(self._complete()), path)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a SavedModel that runs without this package."""
        record = self._record
        export_models(self._require_models(record.ts), record.ts, record.dtype, path)

    def plot(self, *, names: Any = None, ax: Any = None) -> Any:
        """Draw the mass, and the mean and standard deviation of each coordinate, over time."""
        return plots.plot_moments(
            self._get_history(), plots.get_labels(names, self._record.dim), ax
        )

    def plot_marginal(
        self, axes: Any = 0, t: float | None = None, *, names: Any = None, ax: Any = None
    ) -> Any:
        """Draw the marginal of p / mass along one coordinate or over a pair of them."""
        labels, time = plots.get_labels(names, self._record.dim), self._resolve_time(t)
        title = "steady state" if self._record.growth_rate else f"t = {time:g}"
        return plots.plot_marginal(*self._get_particles(t), axes, labels, title, ax)

    def plot_history(self, axis: Any = 0, *, names: Any = None, ax: Any = None) -> Any:
        """Draw the marginal of p / mass along one coordinate against time."""
        return plots.plot_history(
            self._get_history(), axis, plots.get_labels(names, self._record.dim), ax
        )

    def summary(self) -> None:
        """Print the results at t1, their errors and the size of the solve."""
        name, (value, error, _) = self._get_headline()
        mean, covariance = self.mean(), self.covariance()
        rows = {
            name.replace("_", " "): f"{value:.7g} +- {error:.2g} (95%)",
            "mean": f"{np.array2string(mean.value, precision=4, threshold=8)}, "
            f"error norm {np.linalg.norm(mean.error):.2g}",
            "covariance": f"trace {np.trace(covariance.value):.4g}, "
            f"error norm {np.linalg.norm(covariance.error):.2g}",
            "converged": "yes" if self.converged else f"no. {self.message}",
            "method": self.stats.describe_method(),
            "dimension": self._record.dim,
            "time span": "{:.12g} to {:.12g}".format(*self._record.tspan),
            "seed": self._record.seed,
            "seconds": f"{self.seconds:.2f}",
        }
        print("\n".join(f"{label:<13}{text}" for label, text in rows.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return DensitySolution, (self._complete(),)

    def __repr__(self) -> str:
        name, (value, error, _) = self._get_headline()
        return f"DensitySolution({name}={value:.7g}, error={error:.2g}, converged={self.converged})"

    def _get_headline(self) -> tuple[str, Estimate]:
        if self._record.has_finite_mass:
            return "mass", self.mass()
        return "growth_rate", self.growth_rate

    def _estimate_moment(self, name: str, t: float | None) -> Estimate:
        def measure(snapshot: Snapshot) -> tuple[Array, Array, float]:
            tolerance = snapshot.compute_tolerance(name, self._record.rtol, self._record.atol)
            return getattr(snapshot, name).value, getattr(snapshot, name).error, tolerance

        return self._estimate(measure, t, may_enlarge=False)

    def _estimate(
        self,
        measure: Callable[[Snapshot], tuple[Array, Array, float]],
        t: float | None,
        may_enlarge: bool = True,
    ) -> Estimate:
        """Apply `measure`, which returns a value, its error, and that error's tolerance."""
        time, snapshots = self._resolve_time(t), self._record.snapshots
        with self._lock:
            neighbours = self._get_snapshots(time)
            results = [measure(snapshot) for snapshot, _ in neighbours]
            ratio = np.linalg.norm(results[0][1]) / (results[0][2] or np.nan)
            if self._completion and 1 < ratio < np.inf:
                enlarged = self._completion.improve_snapshot(time, float(ratio) ** 2 * may_enlarge)
                snapshots[time], results = enlarged, [measure(enlarged)]
        fractions = [fraction for _, fraction in neighbours]
        values, errors, tolerances = map(np.array, zip(*results, strict=True))
        # Between two times, the bound holds if the quantity is monotone there.
        error = errors.max(0) + max(fractions) * np.ptp(values, axis=0)
        value = np.tensordot(fractions, values, 1)
        return Estimate(value[()], error[()], bool(np.linalg.norm(error) <= tolerances.min()))

    def _average(self, function: UserFunction, level: Replicates) -> tuple[Array, float, Array]:
        """Return each population's mean of `function`, its RMS norm, and where it is constant."""
        weights = level.compute_weights()
        x = tf.constant(level.positions.reshape(weights.size, -1))
        values = np.asarray(function(x), np.float64)
        if values.shape[:1] != (weights.size,):
            raise ValueError(
                f"function returned shape {list(values.shape)} for points {x.shape.as_list()}; it "
                "must return one number or array per point. Reduce over axis=-1."
            )
        values = values.reshape(*weights.shape, *values.shape[1:])
        alive = values[weights > 0]
        if not np.isfinite(alive).all():
            raise ValueError("function returned NaN or infinity where the population lives.")
        values = np.nan_to_num(values, posinf=0, neginf=0)
        square = np.einsum("pn,pn...->...", weights, values**2).sum() / len(weights)
        means = np.einsum("pn,pn...->p...", weights, values)
        return means, float(np.sqrt(square)), np.ptp(alive, axis=0) == 0

    def _resolve_time(self, t: Any) -> float:
        """Return `t` as a key of the record, or as a new time."""
        record, (t0, t1) = self._record, self._record.tspan
        if t is None:
            return record.ts[-1]
        time = float(checks.to_real_array("t", t, max_rank=0, allow_infinite=t1 == np.inf))
        margin = 0 if t1 == np.inf else TIME_TOLERANCE * (t1 - t0)
        if not t0 - margin <= time <= t1 + margin:
            raise ValueError(f"t must lie within tspan ({t0:.12g}, {t1:.12g}), got {time:.12g}.")
        known = (*record.ts, *record.snapshots, *record.models)
        return t0 if t1 == np.inf else next((s for s in known if abs(s - time) <= margin), time)

    def _get_snapshots(self, time: float) -> list[tuple[Snapshot, float]]:
        """Return the snapshot at `time`, or in a loaded solution its neighbours, with weights."""
        snapshots = self._record.snapshots
        with self._lock:
            if time not in snapshots and self._completion:
                snapshots[time] = self._completion.solve_at(time)
        if time in snapshots:
            return [(snapshots[time], 1.0)]
        before, after = max(s for s in snapshots if s < time), min(s for s in snapshots if s > time)
        fraction = (time - before) / (after - before)
        return [(snapshots[before], 1 - fraction), (snapshots[after], fraction)]

    def _get_particles(self, t: float | None) -> tuple[Array, Array]:
        """Return positions `[n, d]`, and weights that sum to 1."""
        neighbours = self._get_snapshots(self._resolve_time(t))
        x = [each.fine.positions.reshape(-1, self._record.dim) for each, _ in neighbours]
        weights = [
            each.fine.compute_weights().ravel() * fraction / len(each.fine.positions)
            for each, fraction in neighbours
        ]
        return np.concatenate(x), np.concatenate(weights)

    def _get_model(self, time: float) -> DensityModel | None:
        with self._lock:
            if time not in self._record.models and self._completion:
                self._record.models[time] = self._completion.fit_density(time)
            return self._record.models[time]

    def _require_models(self, times: list[float]) -> dict[float, DensityModel]:
        """Return the densities at those of `times` that have one; at least the last must."""
        models = {time: model for time in times if (model := self._get_model(time))}
        if times[-1] not in models:
            raise ValueError(
                f"p has no density at t = {times[-1]:g}: the population lies on points or in a "
                "subspace. Use sample or expectation, or give sigma in every coordinate."
            )
        return models

    def _get_history(self) -> History:
        with self._lock:
            if self._record.history is None and self._completion:
                self._record.history = self._completion.record_history()
            assert self._record.history
            return self._record.history

    def _complete(self) -> DensityRecord:
        """Return the record, with all results at `ts`."""
        for time in self._record.ts:
            for name in ("log_mass", "mean", "covariance"):
                self._estimate_moment(name, time)
            self._get_model(time)
        self._get_history()
        return self._record

    def _evaluate(self, name: str, t: Any, x: Any) -> Any:
        record, is_eager = self._record, tf.executing_eagerly()
        is_tensor = not is_eager or tf.is_tensor(x) or tf.is_tensor(t)
        t = record.ts[-1] if t is None else t
        times = record.ts
        if not tf.is_symbolic_tensor(t):
            given = checks.to_real_array("t", t, max_rank=np.ndim(t), allow_infinite=True)
            requested = sorted({self._resolve_time(each) for each in np.unique(given)})
            is_fitted = len(requested) <= MAX_FITTED_TIMES and self._completion
            is_known = set(requested) <= record.models.keys()
            times = requested if is_fitted or is_known else sorted({*times, *record.models})
        with tf.init_scope():
            models = self._require_models(times)
        try:
            x = tf.cast(tf.convert_to_tensor(x, dtype_hint=tf.float64), tf.float64)
        except TypeError, ValueError, tf.errors.OpError:
            raise TypeError("x must hold real numbers in rows of equal length.") from None
        if record.dim == 1 and x.shape.rank <= 1 and x.shape != (1,):
            x = x[..., None]
        if x.shape[-1:] != (record.dim,):
            raise ValueError(f"x must have shape [..., {record.dim}], got {x.shape.as_list()}.")
        t = tf.cast(tf.convert_to_tensor(t, dtype_hint=tf.float64), tf.float64)
        try:
            t += tf.zeros_like(x[..., 0])
        except ValueError, tf.errors.InvalidArgumentError:
            raise ValueError(
                f"t must be a number or one per point of x, {x.shape.as_list()[:-1]}, got shape "
                f"{t.shape.as_list()}."
            ) from None
        rows = tf.reshape(x + tf.zeros_like(t)[..., None], [-1, record.dim])
        results = evaluate_models(models, tf.reshape(t, [-1]), rows)
        if is_eager and name != "covered":
            _warn_if_uncovered(results["covered"].numpy() | np.isneginf(results["log_density"]))
        result = tf.reshape(results[name], tf.shape(t))
        return result if is_tensor else np.asarray(result)[()]


def _warn_if_uncovered(covered: Array) -> None:
    if (count := np.count_nonzero(~covered)) > MAX_UNCOVERED_FRACTION * covered.size:
        warnings.warn(
            f"{count} of {covered.size} points lie where few particles went, or between the fitted "
            "times, so log p may be far off there. See solution.covers.",
            CoverageWarning,
            stacklevel=4,
        )
