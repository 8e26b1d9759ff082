"""Deep splitting: one regression per time step, backward from g."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import keras
import numpy as np
from keras.optimizers.schedules import PiecewiseConstantDecay

from highdim_tf._core import checks
from highdim_tf._core.stats import ModelKind
from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Array
from highdim_tf._equation.binding import Binder, match_vector
from highdim_tf._equation.dynamics import Coefficient
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.freezing import freeze_network
from highdim_tf._fitting.initial_model import has_missing_features, initialise_model
from highdim_tf._fitting.network_stages import initialise_network, resample_network, train_network
from highdim_tf._fitting.paths import TrainingPaths
from highdim_tf._fitting.poisson_regression import PoissonRegression
from highdim_tf._fitting.regression import Regression
from highdim_tf._fitting.step_training import Schedule, StepTraining, build_per_step_model
from highdim_tf._fitting.sweep import Fitter, Sweep
from highdim_tf._fitting.trainer import create_cosine_decay
from highdim_tf._model.design import MAX_LOW_DIM
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.guided_pilot import GuidedPilot
from highdim_tf._pilot.pilot_paths import Drift
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.replicas import Shards
from highdim_tf._solvers.adaptive_solver import AdaptiveSolver
from highdim_tf._solvers.discretisation import Discretisation

# Iterations and peak learning rates for the first step, and for later, warm-started ones.
ITERATIONS, PEAK_RATES = (1200, 300), (1e-2, 5e-3)
# Below this many points, an iteration's overhead outweighs its arithmetic on a CPU.
BATCH_SIZE = 256
# A fit along control trajectories uses g as a feature only after this fraction of the span.
MIN_PAYOFF_FRACTION = 0.95
# The scale of the tanh units along control trajectories, and under a stationary policy, where each
# size multiplies it by the third number.
TRAJECTORY_UNIT_SCALE, POLICY_UNIT_SCALE, UNIT_SCALE_GROWTH = 0.1, 1e-4, 10.0


@dataclass(frozen=True, eq=False, repr=False)
class DeepSplitting(AdaptiveSolver):
    """The default solver. What you set is honoured; the rest is chosen to meet the tolerance.

    By default each step's last layer is solved by least squares, and where that limits the error,
    one network over t and x is trained on values and gradients. Setting any of `network`,
    `optimizer`, `learning_rates`, `batch_size`, `maxiters` or `abstol` trains one network per
    step with an optimizer instead, which is slower.

    Args:
        network: A Keras model from `[batch, d]` to `[batch, 1]`. It is copied, never changed.
            Its constraints hold, and its regularizers add to a loss in units of u's size.
        mc_draws: Draws of y per point.
        optimizer: A Keras optimizer or its name.
        learning_rates: Used in turn within each time step, sharing `maxiters` evenly.
        batch_size: Points per iteration.
        maxiters: Iterations per time step, or `(first step, later steps)`.
        abstol: Stop training a step once its mean squared loss, in u's units, is below this.
        order: 2, or 1 for the scheme of the papers.
        explore_drift: A drift, in the form of `mu`, that moves extra training points to where
            you will read the solution. It does not change the equation.
    """

    network: Any = None
    _: KW_ONLY
    mc_draws: int | None = None
    optimizer: Any = None
    learning_rates: Any = None
    batch_size: int | None = None
    maxiters: Any = None
    abstol: float | None = None
    order: int = 2
    explore_drift: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.network, keras.Layer | None):
            raise TypeError(f"network must be a Keras 3 model, got {self.network!r}.")
        for name in ("mc_draws", "batch_size"):
            if getattr(self, name) is not None:
                self._set(name, checks.check_integer(name, getattr(self, name)))
        if self.order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, got {self.order!r}.")
        if self.optimizer is not None:
            try:
                self._set("optimizer", keras.optimizers.get(self.optimizer))
            except ValueError, TypeError:
                raise ValueError(
                    'optimizer must be a Keras optimizer or a name such as "adam", '
                    f"got {self.optimizer!r}."
                ) from None
        if self.learning_rates is not None:
            rates = checks.to_real_array("learning_rates", self.learning_rates).reshape(-1)
            self._set(
                "learning_rates",
                tuple(checks.check_positive("learning_rates", rate) for rate in rates),
            )
        if self.maxiters is not None:
            counts = (
                checks.check_pair("maxiters", self.maxiters, "(first, later)")
                if np.ndim(self.maxiters)
                else [self.maxiters] * 2
            )
            self._set(
                "maxiters", tuple(checks.check_integer("maxiters", count) for count in counts)
            )
        if self.abstol is not None:
            self._set("abstol", checks.check_positive("abstol", self.abstol, allow_zero=True))
        if self.explore_drift is not None and not callable(self.explore_drift):
            self._set("explore_drift", checks.to_real_array("explore_drift", self.explore_drift))

    @property
    def trains_per_step(self) -> bool:
        settings = (
            self.network,
            self.optimizer,
            self.learning_rates,
            self.batch_size,
            self.maxiters,
            self.abstol,
        )
        return any(setting is not None for setting in settings)

    @property
    def may_train(self) -> bool:
        return self.order == 2 and not self.trains_per_step

    @property
    def may_refit(self) -> bool:
        return self.may_train and self.explore_drift is None

    @property
    def scheme_order(self) -> int:
        return self.order

    def get_initial_draws(self, equation: Equation) -> int:
        return self.mc_draws or super().get_initial_draws(equation)

    @property
    def min_paths(self) -> int:
        return max(super().min_paths, 2 * (self.batch_size or 0))

    def count_paths(self, equation: Equation, steps: int, size: int) -> int:
        return super().count_paths(equation, steps, size + 2 * self.trains_per_step)

    def get_model_kind(self, model: ValueFunction) -> ModelKind:
        if self.trains_per_step:
            return "per_step_networks"
        return "network" if model.is_network else "least_squares"

    def get_fixed_remedies(self) -> dict[str, str]:
        remedies = {}
        if self.maxiters:
            remedies["fit"] = (
                "raise maxiters, change the network or learning_rates, or leave them to the library"
            )
        if self.mc_draws:
            remedies["draws"] = "raise mc_draws, or leave it to the library"
        return remedies

    def check(self, equation: Equation, dt: float | None) -> None:
        super().check(equation, dt)
        if (self.mc_draws or 1) * equation.state_dim > 2**24:
            raise ValueError(
                f"mc_draws times the dimension is {(self.mc_draws or 1) * equation.state_dim:,} "
                f"numbers per point; the limit is {2**24:,}. Lower mc_draws."
            )
        self._bind_explorer(equation)
        if self.network is not None:
            freeze_network(self.network, equation.state_dim, 0, equation.dtype, 0)

    def fingerprint(self, equation: Equation) -> str:
        network: tuple[object, ...] = ()
        explorer = self._bind_explorer(equation)
        if self.network is not None:
            traced, initial_weights = freeze_network(
                self.network, equation.state_dim, 0, equation.dtype, 0
            )
            network = (traced.fingerprint, *initial_weights.values())
        optimizer = self.optimizer and (
            type(self.optimizer).__name__,
            self.optimizer.get_config() | {"name": ""},
        )
        scalar_settings = (
            self.mc_draws,
            self.learning_rates,
            self.batch_size,
            self.maxiters,
            self.abstol,
            self.order,
        )
        return compute_digest(
            scalar_settings, optimizer, explorer and explorer.fingerprint, *network
        )

    def fit(
        self,
        job: Job,
        nodes: Array,
        discretisation: Discretisation,
        previous: ValueFunction | None,
        label: str,
    ) -> ValueFunction:
        engine, equation = job.engine, job.engine.equation
        if previous and previous.progress and discretisation.size <= (previous.progress.size or 0):
            return resample_network(job, previous, nodes)
        pilot = self._run_pilot(job, nodes, discretisation, previous, label)
        if previous and previous.is_network:
            return self._train_network(job, pilot, previous, discretisation.size, label)
        model, trained = self._initialise_model(pilot, discretisation), discretisation.trained
        if trained or (trained is None and _is_coupled(equation, model)):
            if not trained:
                reason = "the pilot shows that a few features do not explain u"
                job.record_decision("model", "network", reason)
            initial_network = initialise_network(pilot, model, discretisation.trajectories)
            return self._train_network(job, pilot, initial_network, discretisation.size, label)
        if self.trains_per_step:
            model = build_per_step_model(job, model, self.network)
        elif discretisation.is_stabilised:
            model = model.add_limits()
        guide = previous or discretisation.trajectories or discretisation.policy
        is_guided = bool(discretisation.trajectories)
        paths = TrainingPaths(
            engine, model, pilot.count, pilot.rng, guide, pilot.pool, is_guided, pilot
        )
        # A trajectory may cross ridges of g that are unrelated to u along it.
        min_payoff_time = MIN_PAYOFF_FRACTION * equation.horizon * is_guided
        fitter: Fitter = Regression(
            engine,
            model,
            min_payoff_time=min_payoff_time,
            unit_scale=_get_unit_scale(discretisation),
        )
        if model.log_link and equation.growth_rate_at_zero:
            fitter = PoissonRegression(model)
        if self.trains_per_step:
            fitter = StepTraining(job, model, self._build_schedule(discretisation.size), label)
        else:
            label += "-final"
        Sweep(job, model, paths, fitter, self.order, label).run()
        return model

    def _initialise_model(self, pilot: PilotRun, discretisation: Discretisation) -> ValueFunction:
        """Return the initial model, whose features are selected from the pilot paths."""
        is_least_squares = not (self.trains_per_step or discretisation.trained)
        regression_paths = pilot.count * (
            is_least_squares and (discretisation.size > 0 or bool(discretisation.trajectories))
        )
        allows_log_link = is_least_squares and discretisation.log_link
        return initialise_model(pilot, discretisation.units, regression_paths, allows_log_link)

    def _train_network(
        self, job: Job, pilot: PilotRun, start: ValueFunction, size: int, label: str
    ) -> ValueFunction:
        """Train the network `start`; restart on a new pilot if the paths leave its region."""
        model = train_network(job, pilot, start, size, label)
        if not (model.progress and model.progress.has_left_region):
            return model
        reason = "the control moves the paths out of the training region"
        job.record_decision("model", "restart the network's training", reason)
        arguments = job.engine, pilot.nodes, pilot.count, pilot.rng, model
        if trajectories := model.progress.trajectories:
            pilot = GuidedPilot(*arguments, trajectories)
        else:
            pilot = PilotRun(*arguments, self.bind_explore_drift(job))
        start = initialise_network(pilot, initialise_model(pilot, 1), model.progress.trajectories)
        return self._train_network(job, pilot, start, size, f"{label}-again")

    def _build_schedule(self, size: int) -> Schedule:
        """Return the optimizer settings for per-step training at `size`."""
        counts = self.maxiters or tuple(count * 2**size for count in ITERATIONS)
        rates = []
        if learning_rates := self.learning_rates:
            ends = (
                np.ceil(np.arange(1, len(learning_rates) + 1) * count / len(learning_rates))
                for count in counts
            )
            rates = [
                PiecewiseConstantDecay([int(k) - 1 for k in end], [*learning_rates, 0.0])
                for end in ends
            ]
        elif not self.optimizer:
            rates = list(map(create_cosine_decay, PEAK_RATES, counts, strict=True))
        return Schedule(
            self.optimizer or keras.optimizers.Adam(),
            counts,
            rates,
            self.batch_size or BATCH_SIZE,
            self.abstol or 0,
            self.network is None,
        )

    def _bind_explorer(self, equation: Equation) -> Coefficient | None:
        """Return `explore_drift` bound to the equation's arguments, or None."""
        if self.explore_drift is None:
            return None
        if not callable(self.explore_drift):
            checks.check_dimension("explore_drift", self.explore_drift, equation.dim)
        binder: Binder = replace(equation.binder, bound={})
        return Coefficient(binder, "explore_drift", self.explore_drift, ("t", "x"), match_vector)

    def bind_explore_drift(self, job: Job) -> Drift | None:
        equation = job.engine.equation
        if (explorer := self._bind_explorer(equation)) is None:
            return None

        def drift(s: float, x: Shards) -> Shards:
            values = np.zeros((x.size, equation.state_dim))
            values[:, : equation.dim] = explorer(equation.to_time(s, 1), x.numpy())
            return x.shard_like(values, equation.dtype)

        return drift


def _get_unit_scale(discretisation: Discretisation) -> float:
    """Return the scale of the tanh units.

    Their extrapolation errors grow from step to step where a control moves points out of a narrow
    training region.
    """
    if discretisation.trajectories:
        return TRAJECTORY_UNIT_SCALE
    if discretisation.policy:
        return min(POLICY_UNIT_SCALE * UNIT_SCALE_GROWTH ** max(discretisation.size, 0), 1.0)
    return 1.0


def _is_coupled(equation: Equation, model: ValueFunction) -> bool:
    """Whether the pilot shows that least squares on a few features would limit the error.

    At a point, a linear equation's estimate is unbiased for any model.
    """
    if equation.state_dim <= MAX_LOW_DIM or model.log_link or model.diagnostics.kinked:
        return False
    depends_on_fit = equation.is_region or not equation.is_linear
    return depends_on_fit and has_missing_features(model)
