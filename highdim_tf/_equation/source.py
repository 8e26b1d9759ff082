"""The source term F = f + non-local terms, with its derivatives in u, as graph code."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced, compute_digest
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.binding import Binder, Shape, ShapeRule, match_scalar
from highdim_tf._equation.box import Box
from highdim_tf._equation.dynamics import with_parameters
from highdim_tf._equation.lattices import Lattice
from highdim_tf._problem.integrals import Integral, NonLocal, label_integrals
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.samplers import (
    BuiltinSampler,
    NormalSampling,
    compute_log_density,
    draw_points,
    get_distributions,
    get_support_bijector,
)

# The trial value of an integral when f is validated: positive, and not a round number.
TRIAL_INTEGRAL = 0.37
# A sampler is truncated to the box only if each coordinate keeps this much probability; rounding
# would distort less.
MIN_CONFINED_MASS = 0.01
INTEGRAND_ROLES = ("t", "x", "y", "u", "u_y", "grad_u", "grad_u_y")


def match_entries(shape: Shape, dim: int) -> Shape | None:
    """one number or one vector per point, shape [...] or [..., k]"""
    return shape if len(shape) <= 1 else None


class IntegralTerm:
    """One `Integral` or `Expectation`. Draws have the layout `[draw_count * row_count, ...]`."""

    def __init__(
        self,
        binder: Binder,
        index: int,
        label: str,
        term: NonLocal,
        box: Box | None,
        rule: ShapeRule = match_scalar,
    ) -> None:
        self.index, self.sampler, self.box = index, term.sampler, box
        self.proposal_name = f"proposal{index}"
        self.dim, self.dtype = binder.dim, binder.dtype
        self.is_integral = isinstance(term, Integral)

        self.shifted = getattr(term.sampler, "shifted", False)
        self.h = binder.bind(
            f"h of {label}", term.h, INTEGRAND_ROLES, rule, derivatives=("u", "u_y", "grad_u")
        )
        self.frozen_sampler = self.frozen_density = None
        has_unbounded_support = isinstance(term.sampler, NormalSampling)
        if isinstance(term.sampler, BuiltinSampler):
            sampler_fingerprint = compute_digest(type(term.sampler).__name__, *term.sampler.arrays)
        else:
            specs = {"count": tf.TensorSpec([], tf.int32), "seed": tf.TensorSpec([2], tf.int32)}
            self.frozen_sampler = Traced.from_function(
                self._draw_from_sampler, specs, watched_variable=binder.watched_variable
            )
            sampler_fingerprint = self.frozen_sampler.fingerprint
            if bijector := get_support_bijector(term.sampler, self.dim):
                spec = {"offset": tf.TensorSpec([None, self.dim], self.dtype)}
                self.frozen_density = Traced.from_function(
                    partial(self._compute_support_density, bijector),
                    spec,
                    watched_variable=binder.watched_variable,
                )
                distant_points = tf.constant(
                    [[1e4] * self.dim, [2e4] * self.dim], term.sampler.dtype
                )
                has_unbounded_support = bool(
                    np.ptp(bijector.forward(distant_points), axis=0).max() > 0
                )
        # Whether an error of u in the far field would be integrated over an infinite volume.
        self.is_unbounded = self.is_integral and has_unbounded_support
        self.is_confined = self._can_confine()
        self.has_density = not self.frozen_sampler or bool(self.frozen_density)
        self.fingerprint = compute_digest(
            self.h.traced.fingerprint, sampler_fingerprint, self.is_integral, self.shifted
        )

    def draw(
        self,
        x: Tensor,
        seed: Tensor,
        proposals: Tensors | None = None,
        lattice: Lattice | None = None,
    ) -> Tensors:
        """Sample one `y` per row of `x`, with its importance `weight`.

        `proposals` may hold an importance-sampling proposal for this term. With a `lattice`, the
        draws of each point are quasi-random.
        """
        count, seed = tf.shape(x)[0], seed + tf.constant([0, self.index])
        proposal = (proposals or {}).get(self.proposal_name)
        # A proposal needs one more uniform variate, to select the mixture component.
        variate_count = self.dim + (proposal is not None)
        uniform_samples = self._draw_uniforms(count, seed, lattice, variate_count)
        if self.box and self.is_confined and proposal is None:
            offset, log_mass = self.sample_within_box(x, uniform_samples)
            y = tf.clip_by_value(offset + self._get_centre(x), self.box.low, self.box.high)
            weight = tf.exp(self._compute_log_weight(offset) + log_mass)
            return {"y": with_parameters(tf.ensure_shape(y, [None, self.dim]), x), "weight": weight}
        if self.frozen_sampler:
            sampler_seed = seed + tf.constant([1, 0])
            offset, log_weight = self.frozen_sampler(
                "offset", "log_weight", count=count, seed=sampler_seed
            )
        else:
            offset = self.sampler.quantile(
                uniform_samples if proposal is None else uniform_samples[:, 1:]
            )
        if proposal is not None:
            offset, log_weight = self._draw_from_proposal(x, offset, uniform_samples, proposal)
        elif not self.frozen_sampler:
            log_weight = self._compute_log_weight(offset)
        offset = tf.ensure_shape(offset, [None, self.dim])
        y = offset + self._get_centre(x)
        weight = tf.exp(log_weight)
        if self.box or proposal is not None:
            valid = (weight > 0) & self.box.contains(y) if self.box else weight > 0
            weight = tf.where(valid, weight, tf.zeros_like(weight))
            y = tf.where(valid[:, None], y, x[:, : self.dim])
        return {"y": with_parameters(y, x), "weight": weight}

    def sample_within_box(self, x: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Return offsets from the sampler truncated to the Neumann box, and the log of its mass.

        `uniforms` are uniform variates, `[row_count, dim]`.
        """
        assert self.box
        distribution, margin = self.sampler.distribution(self.dtype), np.finfo(self.dtype).eps
        low, high = (
            distribution.cdf(np.broadcast_to(end, self.dim) - self._get_centre(x))
            for end in (self.box.low, self.box.high)
        )
        uniforms = tf.clip_by_value(low + uniforms * (high - low), margin, 1 - margin)
        log_mass = tf.reduce_sum(tf.cast(tf.math.log(high - low), tf.float64), -1)
        return self.sampler.quantile(uniforms), log_mass

    def sample(self, count: int, seed: Array) -> Array:
        """Sample `count` offsets from the sampler's centre."""
        points = draw_points(self.sampler, count, self.dim, self.dtype, tf.constant(seed))
        return np.asarray(points, np.float64)

    def compute_log_density(self, offset: Tensor) -> Tensor:
        """Return the sampler's log density in float64, which is -inf outside its support."""
        if self.frozen_density:
            return self.frozen_density("log_density", offset=offset)[0]
        return compute_log_density(self.sampler, offset)

    def evaluate_integrand(
        self, arguments: Tensors, weight: Tensor, *requested: str
    ) -> list[Tensor]:
        """Return `weight` times the outputs `requested` of h, in float64.

        A density in many dimensions overflows float32.
        """
        results = []
        for value in self.h.traced(*requested, **arguments):
            factor = weight if value.shape.rank == 1 else weight[:, None]
            results.append(tf.math.multiply_no_nan(tf.cast(value, tf.float64), factor))
        return results

    def _can_confine(self) -> bool:
        """Return whether inverse-CDF sampling can truncate the sampler to the Neumann box."""
        if not self.box or self.frozen_sampler:
            return False
        low, high = self.box.low, self.box.high
        ends = (low - high, high - low) if self.shifted else (low, high)
        below, above = map(self.sampler.distribution(self.dtype).cdf, ends)
        return bool(np.min(above - below) > MIN_CONFINED_MASS)

    def _get_centre(self, x: Tensor) -> Tensor:
        return x[:, : self.dim] if self.shifted else tf.zeros([], self.dtype)

    def _draw_uniforms(
        self, count: Tensor, seed: Tensor, lattice: Lattice | None, column_count: int
    ) -> Tensor:
        """Return `[count, state_dim]` variates in (0, 1), independent or from `lattice`."""
        # These only feed the sampler's quantile function, and tfp's Uniform is slow to trace.
        draw_uniforms = partial(tf.random.stateless_uniform, dtype=self.dtype)
        if lattice is None:
            values = draw_uniforms([count, column_count], seed)
        else:
            points, shape = lattice.points, [count // tf.shape(lattice.points)[0], column_count]
            seeds = seed, tf.ensure_shape(lattice.seed, [2]) + tf.constant([0, self.index])
            shifts = tf.stack([draw_uniforms(shape, each) for each in seeds])
            values = tf.gather(shifts, tf.cast(points[:, 0], tf.int32))
            values += points[:, None, 1 : column_count + 1]
            # The tent transform makes the integrand periodic, which a lattice rule integrates well.
            values = tf.reshape(2 * tf.abs(values - tf.floor(values) - 0.5), [-1, column_count])
        margin = np.finfo(self.dtype).eps
        return tf.clip_by_value(values, margin, 1 - margin)

    def _compute_log_weight(self, offset: Tensor) -> Tensor:
        if self.is_integral:
            return -compute_log_density(self.sampler, offset)
        return tf.zeros(tf.shape(offset)[:1], tf.float64)

    def _draw_from_sampler(self, inputs: Tensors) -> Tensors:
        offset = draw_points(self.sampler, inputs["count"], self.dim, self.dtype, inputs["seed"])
        # Rounding a draw first could take it out of the support, where its weight is infinite.
        log_weight = self._compute_log_weight(offset)
        log_weight = tf.where(log_weight < np.inf, log_weight, np.float64(-np.inf))
        return {"offset": tf.cast(offset, self.dtype), "log_weight": log_weight}

    def _compute_support_density(self, bijector: Any, inputs: Tensors) -> Tensors:
        """Return the log density, masked to the support: tfp extends many formulas beyond it."""
        offset = tf.cast(inputs["offset"], self.sampler.dtype)
        is_inside = ~tf.reduce_any(tf.math.is_nan(bijector.inverse(offset)), 1)
        log_densities = compute_log_density(self.sampler, offset)
        return {
            "log_density": tf.where(
                is_inside & (log_densities < np.inf), log_densities, np.float64(-np.inf)
            )
        }

    def _draw_from_proposal(
        self, x: Tensor, own: Tensor, uniforms: Tensor, proposal: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return offsets and log weights from a defensive mixture.

        It mixes the sampler's draws `own` with a normal whose mean is affine in `x`.
        """
        mean, scale, slope, mixture_weights = tf.unstack(tf.ensure_shape(proposal, [4, self.dim]))
        normal = get_distributions().Normal(mean + slope * x[:, : self.dim], scale)
        sampler_weight = mixture_weights[0]
        offset = tf.where(uniforms[:, :1] < sampler_weight, own, normal.quantile(uniforms[:, 1:]))
        log_sampler = self.compute_log_density(offset)
        sampler_weight = tf.cast(sampler_weight, tf.float64)
        log_terms = [
            log_sampler + tf.math.log(sampler_weight),
            compute_log_density(normal, offset) + tf.math.log1p(-sampler_weight),
        ]
        log_mixture = tf.maximum(*log_terms) + tf.math.softplus(
            -tf.abs(log_terms[0] - log_terms[1])
        )
        log_measure = (
            tf.where(log_sampler > -np.inf, tf.zeros_like(log_sampler), log_sampler)
            if self.is_integral
            else log_sampler
        )
        return offset, log_measure - log_mixture


class Source:
    """The function f and the non-local `terms` of an equation."""

    def __init__(self, binder: Binder, problem: PIDEProblem, box: Box | None) -> None:
        self.dtype, self.integral = binder.dtype, problem.integral
        items = enumerate(label_integrals(problem.integral).items())
        self.terms = [IntegralTerm(binder, index, *item, box) for index, item in items]
        self.keys = get_integral_keys(problem)
        binder.trial.update(
            dict.fromkeys(self.keys, np.full_like(binder.trial["u"], TRIAL_INTEGRAL))
        )
        self.f = None
        if problem.f is not None:
            unknowns = ("x", "u", "grad_u", *self.keys)
            self.f = binder.bind("f", problem.f, ("t", *unknowns), derivatives=unknowns)
        for key in self.keys:
            if self.f is None or key not in self.f.names:
                raise ValueError(
                    f"integral has the key {key!r}, which f does not name. A dict of integrals is "
                    "passed to f, not added; use a list to add them."
                )
        functions = [term.h for term in self.terms] + ([self.f] if self.f else [])
        self.names = {name for function in functions for name in function.names}
        self.is_zero = not functions
        self.has_nonlocal_drift = any("grad_u" in term.h.names for term in self.terms)
        # The number of states besides x at which F evaluates u, and to which the adjoint may jump.
        self.nonlocal_count = len(self.terms)
        self.varies_in_x = self.f is not None and "d_x" in self.f.traced.outputs
        self.fingerprint = compute_digest(
            self.f and self.f.traced.fingerprint, self.keys, *(t.fingerprint for t in self.terms)
        )

    def evaluate(self, inputs: Tensors, integrals: list[Tensor]) -> Tensor:
        """Return F in float64, given f's arguments `inputs` and each term's mean in `integrals`."""
        total = tf.zeros_like(inputs["u"], tf.float64)
        if self.f:
            (value,) = self.f.traced("value", **inputs, **self._name_integrals(integrals))
            total = tf.cast(value, tf.float64)
        return total if self.keys else sum(integrals, total)

    def differentiate(
        self, inputs: Tensors, integrals: list[Tensor], requested: tuple[str, ...]
    ) -> Tensors:
        """Return the derivatives of f in `requested` and in the named integrals."""
        names = [
            n for n in (*requested, *self.keys) if self.f and f"d_{n}" in self.f.traced.outputs
        ]
        if not (self.f and names):
            return {}
        derivatives = self.f.traced(
            *(f"d_{n}" for n in names), **inputs, **self._name_integrals(integrals)
        )
        return dict(zip(names, derivatives, strict=True))

    def _name_integrals(self, integrals: list[Tensor]) -> Tensors:
        return {
            key: tf.cast(mean, self.dtype) for key, mean in zip(self.keys, integrals, strict=False)
        }


def get_integral_keys(problem: PIDEProblem) -> tuple[str, ...]:
    """Return the argument names by which f takes the integrals."""
    return tuple(problem.integral) if isinstance(problem.integral, Mapping) else ()


def repeat_per_draw(arguments: Tensors, draws: Tensor) -> Tensors:
    """Tile each per-point tensor of `arguments` `draws` times along the batch axis."""
    return {
        name: tf.tile(value, [draws, 1][: value.shape.rank]) if value.shape.rank else value
        for name, value in arguments.items()
    }
