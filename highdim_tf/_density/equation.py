"""A `DensityProblem` in the engine's normalised form. Its paths are the individuals."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._density.interactions import BoundInteraction, InteractionBinder
from highdim_tf._equation import binding
from highdim_tf._equation.binding import ArgumentFormat, Binder, BoundFunction
from highdim_tf._equation.clock import TIME_TOLERANCE
from highdim_tf._equation.dynamics import Coefficient, GeneralStepper
from highdim_tf._equation.equation import Equation
from highdim_tf._problem.density import DensityProblem, Observations
from highdim_tf._runtime.job import Job


class ObservationBinder(Binder):
    """The traced input `observation` is an index, and the user's function gets that row."""

    values: Array

    def _build_argument(self, name: str, inputs: Tensors, form: ArgumentFormat) -> Tensor:
        if name != "observation":
            return super()._build_argument(name, inputs, form)
        return tf.gather(self.values.astype(form.dtype), tf.cast(inputs[name], tf.int32))


class DensityEquation(Equation):
    """The motion of the individuals, with their growth, interactions and observations.

    The path time s is t - t0. For an infinite span, `horizon` is 1 and the solver sets the end.
    """

    may_shift_cell = False

    def __init__(self, density_problem: DensityProblem, dtype: str) -> None:
        self.density_problem = density_problem
        self.has_infinite_span = density_problem.tspan[1] == np.inf
        motion, t0 = density_problem.create_motion_problem(), density_problem.tspan[0]
        super().__init__(
            motion.replace(tspan=(t0, t0 + 1)) if self.has_infinite_span else motion, dtype
        )
        growth = 0.0 if density_problem.growth is None else density_problem.growth
        self.growth = Coefficient(self.binder, "growth", growth, ("t", "x"), binding.match_scalar)
        self.observation_times, self.log_likelihood = np.zeros(0), None
        if observations := density_problem.observations:
            self.observation_times = (observations.times - t0).clip(0, self.horizon)
            self.log_likelihood = self._bind_log_likelihood(observations)
        self._check_names()
        # The bias from k partners is of order step / k, and of order 1 / k if coefficients are
        # nonlinear in the interactions. The divisor makes the leading one four times as large.
        is_affine = self._is_affine_in_pairwise_interactions()
        self.partner_count, self.partner_divisor = (16, 2) if is_affine else (64, 4)

    @property
    def is_mass_conserved(self) -> bool:
        return self.growth.is_zero and not (self.dirichlet or self.log_likelihood)

    @property
    def is_time_dependent(self) -> bool:
        return any("t" in bound.names for bound in self.binder.bound.values())

    @property
    def weak_order(self) -> float:
        """The power of the step by which the bias falls; infinite if there is none."""
        stepper, order = self.diffusion, self.diffusion.weak_order
        if self.growth.bound or self.interactions or self.jump_process:
            order = min(order, 2)
        if self.interactions.keys() & self.diffusion.coefficients[1].names:
            order = 1
        if self.box:
            order = min(order, stepper.neumann_order)
        if edge := self.dirichlet:
            # Even exact steps must be short enough for some particles to survive each.
            is_exact = edge.has_exact_probabilities and order == np.inf
            # Brownian bridges at separate planes leave only the error of the operator splitting.
            is_brownian = stepper.is_exact and not stepper.is_correlated and not self.has_mean_field
            is_split = is_brownian and edge.is_flat and not edge.is_moving
            order = 2 if is_exact else min(order, 1.5 if is_split else 1)
        return float(order)

    @property
    def substep_count(self) -> int:
        """The fine steps per coarse step, which makes the coarse bias about four times as large."""
        return 1 if self.has_exact_grid else 2 if self.weak_order > 1 else 4

    @property
    def has_mean_field(self) -> bool:
        """Whether the drift names an interaction."""
        return bool(self.interactions.keys() & self.diffusion.coefficients[0].names)

    @property
    def reflects_drift(self) -> bool:
        """Whether a drift meets Neumann faces, with noise that is diagonal and does not vanish."""
        stepper = self.diffusion
        is_plain = type(stepper) is GeneralStepper and stepper.weak_order >= 2
        return bool(self.problem.neumann and is_plain and 1 < stepper.neumann_order < np.inf)

    @property
    def has_exact_grid(self) -> bool:
        return self.weak_order == np.inf

    @property
    def code_fingerprint(self) -> str:
        return compute_digest(
            super().code_fingerprint,
            self.growth.fingerprint,
            self.log_likelihood and self.log_likelihood.traced.fingerprint,
            *(each.fingerprint for each in self.interactions.values()),
        )

    @property
    def fingerprint(self) -> str:
        problem = self.density_problem
        draws = np.asarray(problem.draw_initial(2**12, tf.constant([0, 0])))
        points = problem.initial if isinstance(problem.initial, np.ndarray) else draws
        settings = problem.tspan, problem.mass, self.observation_times
        return compute_digest(self.code_fingerprint, points, *settings)

    def locate_observations(self, nodes: Array) -> Array:
        """Return the index of each observation's nearest node, or -1 if it is after the last."""
        times = self.observation_times
        nearest = np.searchsorted((nodes[1:] + nodes[:-1]) / 2, times)
        return np.where(times <= nodes[-1] + TIME_TOLERANCE * self.horizon, nearest, -1)

    def _create_binder(self, watched_variable: WatchedVariable | None) -> Binder:
        """Bind the kernels, and widen the state by the columns of their interactions."""
        self.kernel_binder = super()._create_binder(watched_variable)
        problem = self.density_problem
        self.interactions = {
            name: BoundInteraction(self.kernel_binder, name, interaction)
            for name, interaction in (problem.interactions or {}).items()
        }
        samples = {
            name: each.kernel.sample.reshape(-1, *each.kernel.shape)
            * (1 if each.is_normalized else problem.mass)
            for name, each in self.interactions.items()
        }
        binder = InteractionBinder.from_samples(self.kernel_binder, samples)
        self.centre = binder.trial["x"][0].astype(self.dtype)
        self.state_dim = len(self.centre)
        return binder

    def _bind_log_likelihood(self, observations: Observations) -> BoundFunction:
        trial = self.kernel_binder.trial | {"observation": np.zeros(())}
        binder = ObservationBinder(self.dim, (), self.dtype, self.clock, trial)
        binder.values = observations.values
        label, allowed = "Observations log_likelihood", ("t", "x", "observation")
        return binder.bind(label, observations.log_likelihood, allowed)

    def _is_affine_in_pairwise_interactions(self) -> bool:
        """Probe drift and growth at three multiples of the trial interactions; sigma never is."""
        assert isinstance(self.binder, InteractionBinder)
        names = {name for name, each in self.interactions.items() if each.is_pairwise}
        drift, sigma = self.diffusion.coefficients
        if names & set(sigma.names):
            return False
        t, state = (self.binder.trial[name].astype(self.dtype) for name in ("t", "x"))
        shift = np.zeros_like(state)
        for name in names:
            columns = self.binder.columns[name]
            shift[:, columns] = state[:, columns] + (state[:, columns] == 0)
        for coefficient in (each for each in (drift, self.growth) if names & set(each.names)):
            low, middle, high = (
                np.asarray(coefficient(tf.constant(t), tf.constant(state + factor * shift)))
                for factor in (-0.5, 1, 2.5)
            )
            if not np.abs(low + high - 2 * middle).max() <= 1e-3 * np.abs(high - low).max():
                return False
        return True

    def _check_names(self) -> None:
        named = {name for bound in self.binder.bound.values() for name in bound.names}
        for name in self.interactions.keys() - named:
            raise ValueError(
                f"interactions has {name!r}, but no function names it as an argument without a "
                "default; use it or remove it."
            )
        for label, bound in self.binder.bound.items():
            if label not in ("drift", "sigma", "growth") and self.interactions.keys() & bound.names:
                raise ValueError(f"{label} names an interaction; only drift, sigma and growth may.")
        self.binder.bound |= self.kernel_binder.bound
        if self.has_infinite_span:
            self._check_time_independent()


def get_density_equation(job: Job) -> DensityEquation:
    assert isinstance(job.engine.equation, DensityEquation)
    return job.engine.equation
