"""A coupled problem in normalised form. Its state is x followed by the values of its field."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import PYTHON_OPS, Traced, compute_digest
from highdim_tf._core.types import Array
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._coupling.correction import MAX_DIAGONAL_HESSIAN_DIM
from highdim_tf._coupling.integrals import FieldIntegral
from highdim_tf._density.interactions import BoundInteraction
from highdim_tf._equation.arguments import find_named_roles
from highdim_tf._equation.batch_mixing import SHAPE_OPS
from highdim_tf._equation.binding import Binder
from highdim_tf._equation.drift_term import has_nonlinear_drift
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.frozen import SIGMA_FIELD, FieldBinder, get_field_names
from highdim_tf._equation.objective import takes_control
from highdim_tf._equation.source import TRIAL_INTEGRAL, get_integral_keys
from highdim_tf._equation.vanishing_noise import VanishingNoise
from highdim_tf._problem.boundaries import Robin
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.samplers import as_distribution, get_distributions, is_normal

# Draws of the initial law that locate it and identify it in a checkpoint.
INITIAL_DRAW_COUNT = 4096
# Operations on real numbers whose automatic derivative can miss a part of their change.
DISCONTINUOUS_OPS = PYTHON_OPS | {"Sign", "Floor", "Ceil", "Round", "Rint", "Atan2", "StopGradient"}
DISCONTINUOUS_OPS |= {"FloorMod", "FloorDiv", "If", "StatelessIf", "While", "StatelessWhile"}


class CoupledEquation(Equation):
    """A problem with a `mean_field`, or whose sigma names u or an integral.

    In the second case the population consists of paths from x0 and from draws of y.
    """

    def __init__(self, problem: PIDEProblem, dtype: str) -> None:
        self.field_names, self.named_integrals = get_field_names(problem), problem.integral
        self.feature = "a sigma that names " + (
            "u" if SIGMA_FIELD in self.field_names else "an integral"
        )
        self.feature = "mean_field" if problem.mean_field else self.feature
        self._check_features(problem)
        self.population = problem.mean_field and problem.mean_field.create_population()
        super().__init__(problem.replace(integral=None), dtype)
        self.problem = problem
        self.initial_draws = self.draw_starts(1, INITIAL_DRAW_COUNT, np.random.default_rng(0))[0]
        self._check_field_names()
        self.uses_costates = self.dim > MAX_DIAGONAL_HESSIAN_DIM and self._has_exact_costates()

    @property
    def reads_u_at_x(self) -> bool:
        """Whether the field at x depends on u at x, as opposed to u at draws of y."""
        names = {name for term in self.integrals.values() for name in term.h.names}
        return SIGMA_FIELD in self.field_names or bool(names & {"u", "grad_u"})

    @property
    def is_population_controlled(self) -> bool:
        """Whether the population's motion depends on u."""
        return bool(self.problem.control or not self.population)

    @property
    def weak_order(self) -> int:
        """The power of the step by which the bias of a simulation falls."""
        is_rough = self.jump_process or self.dirichlet or self.box or self.is_bang_bang
        has_variable_sigma = {*self.diffusion.coefficients[1].names} - {"t"}
        return 1 if is_rough or has_variable_sigma else 2

    @property
    def fingerprint(self) -> str:
        kernels = (each.fingerprint for each in (self.interactions | self.integrals).values())
        return compute_digest(super().fingerprint, self.initial_draws, *kernels)

    def draw_starts(
        self,
        population_count: int,
        count: int,
        rng: np.random.Generator,
        normals: Array | None = None,
    ) -> Array:
        """Return `[population_count, count, d]` draws of the initial law, inside the Neumann box.

        For a normal law, the second half of each population mirrors the first, which is the image
        of the standard variates `normals` if they are given.
        """
        if not self.population:
            return np.tile(self.centre[: self.dim], (population_count, count, 1))
        if is_normal(law := as_distribution(self.population.initial, "float64")):
            if normals is None:
                normals = rng.standard_normal((population_count, count // 2, self.dim))
            z = np.concatenate([normals, -normals], 1).astype(law.dtype.as_numpy_dtype)
            is_multivariate = isinstance(law, get_distributions().MultivariateNormalLinearOperator)
            draws = np.asarray(
                law.mean() + (law.scale.matvec(z) if is_multivariate else law.stddev() * z)
            )
        else:
            seeds = tf.constant(rng.integers(2**31, size=(population_count, 2), dtype=np.int32))
            draws = np.stack([self.population.draw_initial(count, seed) for seed in seeds])
        draws = draws.astype(self.dtype)
        return np.asarray(self.box.reflect(draws) if self.box else draws)

    def _create_binder(self, watched_variable: WatchedVariable | None) -> Binder:
        self.kernel_binder = plain = super()._create_binder(watched_variable)
        interactions = self.population.interactions if self.population else {}
        self.interactions = {
            name: BoundInteraction(plain, name, each) for name, each in interactions.items()
        }
        samples = {
            name: each.kernel.sample.reshape(-1, *each.kernel.shape)
            for name, each in self.interactions.items()
        }
        # g is not bound yet, so u has an arbitrary positive value.
        trial_u = np.full(len(plain.trial["x"]), TRIAL_INTEGRAL)
        plain.trial.update(u=trial_u, u_y=trial_u)
        self.integrals = {
            key: FieldIntegral(plain, index, key, term, self.box)
            for index, (key, term) in enumerate(dict(self.named_integrals or {}).items())
        }
        samples |= {SIGMA_FIELD: trial_u} if SIGMA_FIELD in self.field_names else {}
        for key, term in self.integrals.items():
            samples[key] = np.full((1, *term.h.shape), TRIAL_INTEGRAL)
        binder = FieldBinder.from_samples(plain, samples)
        self.columns = binder.columns
        self.centre = binder.trial["x"][0].astype(self.dtype)
        self.state_dim = len(self.centre)
        return binder

    def _has_exact_costates(self) -> bool:
        """Return whether the derivative of a path's cost at a fixed field has the mean grad u."""
        if not self.population or any(each.is_pairwise for each in self.interactions.values()):
            return False
        if self.dirichlet or self.jump_process or isinstance(self.diffusion, VanishingNoise):
            return False
        functions = [self.g, *(each.bound for each in self.diffusion.coefficients)]
        functions += self.hamiltonian.functions if self.hamiltonian else []
        return all(is_continuous(each.traced) for each in functions if each)

    def _check_features(self, problem: PIDEProblem) -> None:
        names = "obstacle", "events", "parameters", "x0_sample", "process", "periodic"
        features = {name: getattr(problem, name) is not None for name in names}
        if problem.mean_field or not get_integral_keys(problem):
            features["integral"] = bool(problem.integral)
        features["a Robin boundary"] = isinstance(problem.neumann, Robin)
        features["an infinite tspan"] = problem.is_stationary
        features["a sigma that names control"] = takes_control(problem.sigma)
        if problem.mean_field:
            features["a sigma that names u"] = bool(find_named_roles(problem.sigma, ["u"]))
            features["a mu that names u or grad_u"] = has_nonlinear_drift(problem)
            features["both control and an f that names grad_u"] = bool(
                problem.control and find_named_roles(problem.f, ["grad_u"])
            )
        remedies = {
            "process": "give mu and sigma instead",
            "x0_sample": "give x0 alone",
            "parameters": "solve once for each value",
            "an infinite tspan": "give a finite one",
        }
        if not problem.mean_field:
            remedies["integral"] = "give a dict of integrals, and add them in f"
        for name in (name for name, is_present in features.items() if is_present):
            remedy = remedies.get(name, "remove one of them")
            raise ValueError(f"{self.feature} cannot be combined with {name}; {remedy}.")

    def _check_field_names(self) -> None:
        problem, names = self.problem, [*self.interactions, *self.integrals]
        labels = ["g"] * bool(self.population) + ["f", "mu", "sigma"]
        owner = "mean_field has the interaction" if self.population else "integral has the key"
        listed = f"{', '.join(labels[:-1])} and sigma"
        named = {n for label in labels for n in find_named_roles(getattr(problem, label), names)}
        for name in {*names} - named:
            raise ValueError(
                f"{owner} {name!r}, but none of {listed} names it as an argument without a "
                "default; use it or remove it."
            )
        for label, bound in self.binder.bound.items():
            for name in {*names} & {*bound.names} if label not in labels else ():
                raise ValueError(f"{label} names {name!r}; only {listed} may.")
        is_deterministic = self.diffusion.coefficients[1].is_zero and not self.jump_process
        if problem.control and is_deterministic and not np.ptp(self.initial_draws, axis=0).any():
            raise ValueError(
                "With sigma=0, a mean-field game needs an initial law that is not a single point."
            )


def is_continuous(traced: Traced) -> bool:
    """Return whether the output `value` is computed without thresholds on real numbers."""
    pending = [traced.origin.graph.outputs[list(traced.outputs).index("value")].op]
    visited = set(pending)
    while pending:
        operation = pending.pop()
        if operation.type in SHAPE_OPS:
            continue
        if any(tensor.dtype.is_floating for tensor in operation.inputs):
            is_opaque = operation.type in DISCONTINUOUS_OPS or operation.type.endswith("Call")
            if is_opaque or not all(tensor.dtype.is_floating for tensor in operation.outputs):
                return False
        pending += (inputs := {tensor.op for tensor in operation.inputs} - visited)
        visited |= inputs
    return True
