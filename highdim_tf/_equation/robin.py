"""A Robin boundary: a reflecting box with a flux through its faces, as graph code.

With K for the distance by which a face has pushed a path back, its *local time*, a step satisfies
u(start) = E[u(end) + integral of flux dK]. The flux is linearised in u, and that linear equation in
K is solved exactly, so the step maps u at its end affinely, whatever the transfer coefficient.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.binding import Binder
from highdim_tf._equation.boundary import NeumannBoundary, compute_mills_ratio
from highdim_tf._equation.box import Box
from highdim_tf._equation.dependence import find_polynomial_terms
from highdim_tf._equation.dynamics import SPLIT_NEUMANN_ORDER, Stepper, with_parameters
from highdim_tf._problem.boundaries import Robin
from highdim_tf._problem.problem import Constant

LABEL = "Robin flux"
# A step reaches a face from at most this many standard deviations.
MAX_REACH = 4
# Below this magnitude, log1p(z) / z and expm1(z) / z are replaced by their series.
SERIES_THRESHOLD = 1e-3
# Distances are clipped at this many standard deviations, which keeps them finite without noise.
MAX_SCORE = 1e3


class Contact(NamedTuple):
    """A step's contact with the nearer face of each bounded axis. Fields are `[row, axis]`.

    `face` is that face's coordinate, and `push` the local time that the step determines. A Brownian
    bridge of standard deviation `scale` adds to it. The bridge runs between the distances `start`
    and `abs(end)`, and `end` is negative if the increment crossed the face.
    """

    face: Tensor
    push: Tensor
    scale: Tensor
    start: Tensor
    end: Tensor


class FluxTerms(NamedTuple):
    """The `change` that a step's flux adds to u at its end, and the derivative `growth` of the sum.

    `variate` has mean zero, and is the part of `change` that the bridge's averaging adds.
    """

    change: Tensor
    growth: Tensor
    variate: Tensor


class RobinBoundary(NeumannBoundary):
    """With independent Gaussian increments, the local time is averaged over the Brownian bridge
    between the ends of a step. Otherwise it is the distance by which the step was folded back.
    """

    def __init__(self, binder: Binder, robin: Robin, box: Box) -> None:
        super().__init__(box, binder.dim)
        low, high = (np.broadcast_to(end, self.dim) for end in (box.low, box.high))
        self.axes = np.flatnonzero(np.isfinite(low) | np.isfinite(high))
        self.low, self.high = low[self.axes], high[self.axes]
        self.state_dim = binder.trial["x"].shape[1]
        flux = robin.flux if callable(robin.flux) else Constant(robin.flux)
        self.flux = binder.bind(LABEL, flux, ("t", "x", "u"), derivatives=("u",))
        self.fingerprint, traced = self.flux.traced.fingerprint, self.flux.traced
        self.depends_on_u = "u" in self.flux.names
        self.depends_on_x = "x" in self.flux.names and callable(robin.flux)
        self.is_affine = max(find_polynomial_terms(traced, "value", ["u"]))[0] <= 1
        # Whether the linearised flux is the same at both ends of a step.
        self.is_constant = self.is_affine and not (self.depends_on_x or "t" in self.flux.names)
        if self.depends_on_x and "t" in self.flux.names:
            # The search for discontinuities in t evaluates `binder.bound` at interior points.
            total = Traced.from_function(self._sum_faces, binder.make_specs(list(traced.inputs)))
            binder.bound[LABEL] = replace(self.flux, traced=total)

    @property
    def point_count(self) -> int:
        """The number of points per path at which one evaluation needs the flux."""
        return 1 if self.is_affine and not self.depends_on_x else len(self.axes)

    @property
    def row_size(self) -> int:
        """The number of elements per path in the largest array of a step."""
        return len(self.axes) * (self.state_dim if self.depends_on_x else len(Contact._fields))

    def get_weak_order(self, stepper: Stepper, has_jumps: bool, has_control: bool) -> float:
        """Return an upper bound on the weak order of a step."""
        is_split = has_control or (has_jumps and not self.is_affine)
        return SPLIT_NEUMANN_ORDER if stepper.has_independent_noise and not is_split else 1

    def advance(
        self,
        stepper: Stepper,
        times: tuple[Tensor, ...],
        state: Tensor,
        noise: Tensor,
        control: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the state after a reflected step, and its `Contact`, stacked along axis 1.

        `times` is (t at the start, t at the end, step size). Half of `control` acts at each end.
        """
        (t, t_end, h), push = times, 0.0
        shift = 0.0 if control is None else h / 2 * control[:, : self.dim]
        if control is not None:
            shifted = state[:, : self.dim] + shift
            state = with_parameters(self.box.reflect(shifted), state)
            push = abs(state[:, : self.dim] - shifted)
        origin, arrival, drift = stepper.split_step(t, t_end, h, state, noise)
        shifted = tf.ensure_shape(self.box.reflect(arrival) + drift + shift, [None, self.dim])
        x = self.box.reflect(shifted)
        origin, arrival, push = map(self._select_axes, (origin, arrival, push + abs(x - shifted)))
        face, inward = self._find_faces((origin + arrival) / 2)
        start, end = inward * (origin - face), inward * (arrival - face)
        if stepper.has_independent_noise:
            scale = tf.sqrt(h) * self._get_volatilities(stepper, (t + t_end) / 2, state)
            contact = Contact(face, push + 2 * tf.nn.relu(-start), scale, abs(start), end)
            # The bridge starts at the mirror image of an origin outside the box.
            contact = contact._replace(end=tf.where(start < 0, -end, end))
        else:
            contact = Contact(face, push + 2 * tf.nn.relu(-end), *[tf.zeros_like(end)] * 3)
        return with_parameters(x, state), tf.stack(contact, 1)

    def create_empty_contact(self, state: Tensor) -> Tensor:
        """Return the stacked `Contact` of a step of size zero."""
        return tf.zeros([tf.shape(state)[0], len(Contact._fields), len(self.axes)], state.dtype)

    def integrate(
        self, stepper: Stepper, stacked_contact: Tensor, step_start: Tensors, step_end: Tensors
    ) -> FluxTerms:
        """Return the terms of a step, given `t`, `x` and `u` at its ends."""
        contact, u = Contact(*tf.unstack(stacked_contact, len(Contact._fields), 1)), step_end["u"]
        flux, slope = self._linearise(contact, step_end, u)
        local_time, variate = contact.push, tf.zeros_like(u)
        if stepper.has_independent_noise:
            start_flux, start_slope = self._linearise(contact, step_start, step_start["u"])
            if not self.is_constant:
                # With correlated noise, the start's covariance with K would bias this average.
                flux = (flux + start_flux + start_slope * (u - step_start["u"])[:, None]) / 2
                slope = (slope + start_slope) / 2
            mean = _average_bridge(contact, slope)
            fraction = tf.maximum(slope * mean, np.finfo(u.dtype.name).eps - 1)
            local_time += mean * _divide_by_argument(tf.math.log1p, fraction, -0.5)
            excess = _average_bridge(contact, 0.0) - 2 * tf.nn.relu(-contact.end)
            variate = tf.reduce_sum(tf.math.multiply_no_nan(start_flux, excess), 1)
        exponent = tf.reduce_sum(slope * local_time, 1)
        total = tf.reduce_sum(tf.math.multiply_no_nan(flux, local_time), 1)
        change = total * _divide_by_argument(tf.math.expm1, exponent, 0.5)
        return FluxTerms(change, tf.exp(exponent), variate)

    def compute_stiffness(self, stepper: Stepper, h: Tensor, point: Tensors) -> Tensor:
        """Return the batch's largest h * (sigma * d flux/du)**2 within a step of a face.

        `point` holds `t`, `x` and `u`. The result is 0 if `integrate` is accurate for any value.
        """
        if self.is_affine and stepper.has_independent_noise:
            return tf.zeros_like(h)
        x = self._select_axes(point["x"])
        face = self._find_faces(x)[0]
        scale = tf.sqrt(h) * self._get_volatilities(stepper, point["t"], point["x"])
        slope = self._evaluate(point["t"], point["x"], face, point["u"][:, None])[1]
        is_near = abs(x - face) < MAX_REACH * scale
        return tf.reduce_max(tf.square(scale * slope) * tf.cast(is_near, x.dtype))

    def count_kinks(self, obstacle: Traced, t: Tensor, state: Tensor) -> Tensor:
        """Count the projections of `state` at which `obstacle` rises outward faster than the flux.

        Stopping on the face may be optimal there, as at a concave kink of the obstacle.
        """
        face, inward = self._find_faces(self._select_axes(state))
        points = self._project(state, face)
        reward, *gradient = obstacle(*obstacle.outputs, t=t, x=points)
        flux = self.flux.traced("value", t=t, x=points, u=reward)[0]
        normals = -tf.reshape(inward[..., None] * self._is_normal, points.shape)
        derivative = tf.reduce_sum(normals * gradient[0], 1) if gradient else 0.0
        return tf.math.count_nonzero(derivative > flux)

    def _linearise(self, contact: Contact, point: Tensors, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flux on each face at `u`, and its slope, from the tangent at the face's u."""
        t, state, u = point["t"], point["x"], u[:, None]
        flux, slope = self._evaluate(t, state, contact.face, u)
        if self.is_affine:
            return flux, slope
        reach = contact.push + MAX_REACH * contact.scale
        distance = tf.minimum(abs(self._select_axes(state) - contact.face), reach)
        # One Newton step for u_face = u + distance * flux(u_face).
        offset = tf.math.multiply_no_nan(flux, distance) / (1 + distance * tf.nn.relu(-slope))
        flux, slope = self._evaluate(t, state, contact.face, u + offset)
        return flux - slope * offset, slope

    def _evaluate(self, t: Tensor, state: Tensor, face: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flux and its derivative in `u` at the projections of `state` on each `face`.

        `u` and the results broadcast to `[row, axis]`.
        """
        count = self.point_count
        if self.depends_on_x:
            points = self._project(state, face)
        else:
            points = tf.reshape(tf.tile(state, [1, count]), [-1, self.state_dim])
        inputs = {"t": t, "x": points, "u": tf.reshape(u + tf.zeros_like(face[:, :count]), [-1])}
        outputs = self.flux.traced(*["value", "d_u"][: 1 + self.depends_on_u], **inputs)
        flux, *slope = (tf.reshape(each, [-1, count]) for each in outputs)
        return flux, slope[0] if slope else tf.zeros_like(flux)

    @property
    def _is_normal(self) -> Array:
        """`[axis, state_dim]`: whether a coordinate is the one that an axis's faces bound."""
        return np.asarray(np.arange(self.state_dim) == self.axes[:, None])

    def _project(self, state: Tensor, face: Tensor) -> Tensor:
        """Return `state` projected on each `face`, `[row * axis, state_dim]`."""
        points = tf.where(self._is_normal, face[..., None], state[:, None])
        return tf.reshape(points, [-1, self.state_dim])

    def _sum_faces(self, inputs: Tensors) -> Tensors:
        """Return a mixture of the fluxes on all faces, as `value`."""
        state, total = inputs["x"], 0
        u, zeros = inputs.get("u", state[:, 0])[:, None], tf.zeros_like(self._select_axes(state))
        for side, (near, far) in enumerate([(self.low, self.high), (self.high, self.low)]):
            flux = self._evaluate(
                inputs["t"], state, zeros + np.where(np.isinf(near), far, near), u
            )
            total += tf.reduce_mean(flux[0], 1) * math.e**-side
        return {"value": total}

    def _find_faces(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nearer face along each of `axes`, and the sign of its inward normal."""
        is_high = x > self.low / 2 + self.high / 2
        return tf.where(is_high, self.high, self.low), 1 - 2 * tf.cast(is_high, x.dtype)

    def _get_volatilities(self, stepper: Stepper, t: Tensor, state: Tensor) -> Tensor:
        volatilities = stepper.compute_volatilities(t, state)
        return self._select_axes(volatilities + tf.zeros_like(state[:, : self.dim]))

    def _select_axes(self, columns: Tensor) -> Tensor:
        if len(self.axes) == self.dim:
            return columns[:, : self.dim]
        return tf.gather(columns, self.axes, axis=1)


def _average_bridge(contact: Contact, slope: Tensor) -> Tensor:
    """Return the mean of expm1(`slope` * K) / `slope` over the reflected Brownian bridge.

    It is the ratio of the Robin and the Neumann heat kernel of a half-line, less 1, over `slope`.
    """
    start, end = (
        distance / tf.maximum(contact.scale, distance / MAX_SCORE + 1e-18)
        for distance in (contact.start, abs(contact.end))
    )
    mills_ratio = compute_mills_ratio(start + end - slope * contact.scale)
    return 2 * contact.scale * tf.sigmoid(-2 * start * end) * mills_ratio


def _divide_by_argument(function: Callable[[Tensor], Tensor], z: Tensor, slope: float) -> Tensor:
    """Return `function(z) / z`, which is 1 + `slope` * z near 0, with a finite derivative."""
    is_small = abs(z) < SERIES_THRESHOLD
    safe = tf.where(is_small, tf.ones_like(z), z)
    return tf.where(is_small, 1 + slope * z, function(safe) / safe)
