"""u and its derivatives, each as a mean over paths.

Derivatives are central differences with common random numbers, which stay valid across kinks, jumps
and stopping decisions. With many entries, each path is perturbed in one random direction, and
reverse mode gives all entries at once. It is only a control variate: the differences correct it.
"""

from abc import ABC, abstractmethod
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._estimation.readout import GROUP_COUNT, Batch, PathSampler, PathScheme

# Up to these dimensions, the paths cycle through the coordinates, or through their pairs.
MAX_CYCLED_DIM, MAX_PAIRED_DIM = 16, 4
# Up to this many entries of a variable per point, differences cost less than a reverse pass.
MAX_ENTRIES_PER_POINT = 2
# Up to this many scalar variables, differences also avoid the overhead of one pass per group.
MAX_DIFFERENCED_SCALARS = 6
# If it saves this factor in paths, the noisiest coordinate gets up to this many per cycle.
REALLOCATION_GAIN, MAX_REPEATS = 1.4, 8
# The shortest difference step, in units in the last place.
MIN_STEP_ULPS = 16


class DerivativeMethod(NamedTuple):
    """A differentiation method. All have the same mean, up to the bias from `difference_step`."""

    # The difference step, as a fraction of the scale on which u varies.
    difference_step: float
    reverse: bool = False
    # The factor on steps that only correct a reverse pass, so that kinks add less variance.
    step_factor: float = 1.0


class Quantity(ABC):
    # The order of the derivative.
    order = 1
    # The group count of a batch, and a divisor of each group's repeat count.
    groups, cycle = GROUP_COUNT, 1
    # Whether reverse mode could help, and whether the entry count requires it.
    may_reverse = needs_reverse = False
    # Whether samples perturb the start points, or need each path's value and not only the mean.
    moves_points = True

    def __init__(self, readout: PathSampler, path_scale: Array) -> None:
        """`path_scale`, `[point, d]`, is the standard deviation of the paths from each point."""
        self.readout, self.path_scale, self.dim = readout, path_scale, readout.equation.dim
        self.dtype = readout.equation.dtype

    @property
    @abstractmethod
    def scale(self) -> Array:
        """`[point, ...]`: the product of the lengths by which each entry divides u."""

    @abstractmethod
    def sample(
        self, batch: Batch, scheme: PathScheme, method: DerivativeMethod
    ) -> tuple[Array, Array]:
        """Return unbiased means, `[group, point, ...]`, and the `sample_variate`."""

    def sample_variate(self, batch: Batch, scheme: PathScheme, method: DerivativeMethod) -> Array:
        """Return the cheapest estimate that is correlated with `sample`."""
        return self.sample(batch, scheme, method)[1]

    def reallocate_paths(self, standard_error: Array) -> bool:
        """Allocate more paths to the noisiest entries, and return whether anything changed."""
        return False

    def _compute_steps(self, fraction: float) -> Array:
        """Return the steps in x, `[point, d]`."""
        return self._round_steps(fraction, self.readout.points[:, : self.dim], self.path_scale)

    def _round_steps(self, fraction: float, values: Array, scale: Array) -> Array:
        """Return `fraction * scale`, exactly representable at `values`, as rounding is a bias."""
        spacing = np.spacing((np.abs(values) + scale).astype(self.dtype))
        ulp_count = np.maximum(np.round(fraction * scale / spacing), MIN_STEP_ULPS)
        return np.asarray(ulp_count * spacing, self.dtype)

    def _pad_steps(self, steps: Array) -> Array:
        """Pad `steps` with zeros for the parameters."""
        extra = self.readout.equation.state_dim - self.dim
        return np.pad(steps, [(0, 0)] * (steps.ndim - 1) + [(0, extra)]) if extra else steps

    def _draw_signs(self, batch: Batch, label: int) -> Array:
        """Return Rademacher directions, `[group, repeat, point, d]`."""
        shape = (*batch.x.shape[:-1], self.dim)
        bits = np.random.default_rng([batch.seed, label]).integers(2, size=shape, dtype=np.int8)
        return np.asarray(2 * bits - 1)

    def _cycle_axes(self, batch: Batch, repeats: Array | int) -> Array:
        """Return unit vectors, `[1, repeat, 1, d]`, each repeated `repeats` times in a cycle."""
        cycle = np.repeat(np.eye(self.dim, dtype=np.int8), repeats, 0)
        return np.resize(cycle, (1, batch.x.shape[1], 1, self.dim))


class Value(Quantity):
    order, moves_points = 0, False

    @property
    def scale(self) -> Array:
        return np.ones(len(self.path_scale))

    def sample(
        self, batch: Batch, scheme: PathScheme, method: DerivativeMethod
    ) -> tuple[Array, Array]:
        means = self.readout(batch, scheme).mean(1)
        return means, means


class Gradient(Quantity):
    def __init__(self, readout: PathSampler, path_scale: Array) -> None:
        super().__init__(readout, path_scale)
        # The number of paths per cycle that are perturbed along each coordinate.
        self.axis_repeats = np.ones(self.dim, int)
        self.cycle = self.dim if self.dim <= MAX_CYCLED_DIM else 1
        self.may_reverse = self.dim > MAX_PAIRED_DIM
        x = readout.to_device(readout.points)
        self.model_gradient = readout.engine.evaluate_model(readout.model, readout.s, 1, x)[
            "gradient"
        ].numpy()

    @property
    def scale(self) -> Array:
        return self.path_scale

    def sample(
        self, batch: Batch, scheme: PathScheme, method: DerivativeMethod
    ) -> tuple[Array, Array]:
        predicted = (
            self._differentiate_paths(batch, scheme)
            if method.reverse
            else self.model_gradient[:, : self.dim]
        )
        length = self._compute_steps(method.difference_step * method.step_factor)
        is_cyclic = self.dim <= MAX_CYCLED_DIM
        direction = (
            self._cycle_axes(batch, self.axis_repeats) if is_cyclic else self._draw_signs(batch, 3)
        )
        step = direction * length
        up, down = (self.readout(batch, scheme, self._pad_steps(sign * step)) for sign in (1, -1))
        residual = (up - down) / 2 - np.einsum("...i,...i", predicted, step)
        correction = _average_outer_products(residual[..., None], direction)[..., 0, :] / length
        correction *= self.cycle / self.axis_repeats
        if method.reverse:
            return (variate := _average_repeats(predicted)) + correction, variate
        return predicted + correction, predicted + correction

    def sample_variate(self, batch: Batch, scheme: PathScheme, method: DerivativeMethod) -> Array:
        if method.reverse:
            return _average_repeats(self._differentiate_paths(batch, scheme))
        return super().sample_variate(batch, scheme, method)

    def reallocate_paths(self, standard_error: Array) -> bool:
        magnitudes = np.linalg.norm(standard_error, axis=0)
        if (
            self.dim > MAX_CYCLED_DIM
            or not self.dim * magnitudes @ magnitudes > REALLOCATION_GAIN * magnitudes.sum() ** 2
        ):
            return False
        self.axis_repeats = np.ceil(MAX_REPEATS * magnitudes / magnitudes.max()).astype(int).clip(1)
        self.cycle = int(self.axis_repeats.sum())
        return True

    def _differentiate_paths(self, batch: Batch, scheme: PathScheme) -> Array:
        gradients, stopped = self.readout.differentiate(batch, scheme)[0], self.readout.stopped
        gradients[:, :, stopped] = self.model_gradient[stopped]
        return gradients[..., : self.dim]


class Hessian(Quantity):
    order = 2

    def __init__(self, readout: PathSampler, path_scale: Array) -> None:
        super().__init__(readout, path_scale)
        self.cycles_axes = self.dim <= MAX_PAIRED_DIM
        self.cycle = self.dim**2 if self.cycles_axes else 1
        self.may_reverse = not self.cycles_axes

    @property
    def scale(self) -> Array:
        return np.asarray(self.path_scale[:, :, None] * self.path_scale[:, None])

    def sample(
        self, batch: Batch, scheme: PathScheme, method: DerivativeMethod
    ) -> tuple[Array, Array]:
        if self.cycles_axes:
            outer, inner = self._cycle_axes(batch, self.dim), self._cycle_axes(batch, 1)
        else:
            outer, inner = self._draw_signs(batch, 3), self._draw_signs(batch, 4)
        long, short = (
            self._compute_steps(method.difference_step * fraction)
            for fraction in (1, method.step_factor)
        )
        outer_step, inner_step = outer * long, inner * short
        residual = np.zeros(batch.x.shape[:-1])
        for a, b in product((1, -1), repeat=2):
            residual += (
                a
                * b
                / 4
                * self.readout(batch, scheme, self._pad_steps(a * outer_step + b * inner_step))
            )
        if not method.reverse:
            means = self._symmetrise_product(
                outer / long, self.cycle * residual[..., None] * inner / short
            )
            return means, means
        change = self._difference_gradients(batch, scheme, outer_step)
        residual -= np.einsum("...i,...i", change, inner_step)
        variate = self._symmetrise_product(outer / long, change)
        return variate + self._symmetrise_product(
            outer / long, residual[..., None] * inner / short
        ), variate

    def sample_variate(self, batch: Batch, scheme: PathScheme, method: DerivativeMethod) -> Array:
        if not method.reverse:
            return super().sample_variate(batch, scheme, method)
        outer, long = self._draw_signs(batch, 3), self._compute_steps(method.difference_step)
        return self._symmetrise_product(
            outer / long, self._difference_gradients(batch, scheme, outer * long)
        )

    def _difference_gradients(self, batch: Batch, scheme: PathScheme, step: Array) -> Array:
        """Return the central difference of the pathwise gradient over `step`."""
        up, down = (
            self.readout.differentiate(batch, scheme, self._pad_steps(s * step))[0] for s in (1, -1)
        )
        change = (up - down)[..., : self.dim] / 2
        change[:, :, self.readout.stopped] = 0
        return np.asarray(change)

    def _symmetrise_product(self, left: Array, right: Array) -> Array:
        """Return the symmetric part of the mean outer product."""
        total = _average_outer_products(right, left)
        return np.asarray((total + total.swapaxes(-1, -2)) / 2)


class TimeDerivative(Quantity):
    """A one-sided difference toward g, since the equation may be undefined outside its span."""

    moves_points = False

    @property
    def scale(self) -> Array:
        return np.full(len(self.path_scale), self.readout.next_breakpoint - self.readout.s)

    def sample(
        self, batch: Batch, scheme: PathScheme, method: DerivativeMethod
    ) -> tuple[Array, Array]:
        delay = method.difference_step * float(self.scale[0]) / 2
        value_0, value_1, value_2 = (self.readout(batch, scheme, delay=k * delay) for k in range(3))
        sign = 1 if self.readout.equation.problem.terminal else -1
        means = sign * (4 * value_1 - 3 * value_0 - value_2).mean(1) / (2 * delay)
        return means, means


class ParameterDerivative(Quantity):
    """The derivatives in the parameters `readout.parameter_axes`.

    The equation may be undefined outside their ranges, so differences near an end are one-sided.
    """

    def __init__(self, readout: PathSampler, path_scale: Array) -> None:
        super().__init__(readout, path_scale)
        self.axes = np.array(readout.parameter_axes)
        low, high = np.array([*readout.equation.parameters.values()])[self.axes - self.dim].T
        # The model may have been fitted on narrower ranges.
        model_scale = readout.model.diagnostics.scale[self.axes]
        self.lengths = np.minimum((high - low) / np.sqrt(12), model_scale)
        self.values = readout.points[:, self.axes]
        # `[point, parameter]`: the direction of a one-sided difference, or 0. The longest step is
        # shorter than this margin.
        margin = self.lengths / 2
        self.sides = (self.values < low + margin) * 1 - (self.values > high - margin)

    @property
    def scale(self) -> Array:
        return np.tile(self.lengths, (len(self.values), 1))

    def sample(
        self, batch: Batch, scheme: PathScheme, method: DerivativeMethod
    ) -> tuple[Array, Array]:
        lengths = self._round_steps(method.difference_step, self.values, self.lengths)
        centre = self.readout(batch, scheme).mean(1) if self.sides.any() else 0
        columns = []
        for axis, length, side in zip(self.axes, lengths.T, self.sides.T, strict=True):
            step = np.outer(length, np.arange(batch.x.shape[-1]) == axis)
            first, second = (
                self.readout(batch, scheme, multiple[:, None] * step).mean(1)
                for multiple in np.where(side, [side, 2 * side], [[1], [-1]])
            )
            one_sided = side * (4 * first - 3 * centre - second)
            columns.append(np.where(side, one_sided, first - second) / (2 * length))
        return (np.stack(columns, -1),) * 2


class Sensitivity(Quantity):
    """The derivative with respect to the equation's differentiated variables, flattened.

    If the sampler has `point_weights`, it is that of the weighted sum of u, as a single point.
    """

    def __init__(self, readout: PathSampler, path_scale: Array) -> None:
        super().__init__(readout, path_scale)
        assert readout.equation.watched_variable
        self.watched_variable = readout.equation.watched_variable
        self.magnitudes = self.watched_variable.estimate_scales()
        is_weighted = readout.point_weights is not None
        self.output_count = 1 if is_weighted else len(path_scale)
        # A reverse pass gives one sum over all its paths.
        is_large = self.is_large_for(self.watched_variable, self.output_count)
        is_large &= is_weighted or not readout.stopped.any()
        self.may_reverse = self.needs_reverse = self.moves_points = is_large
        self.groups = 1 if is_large else GROUP_COUNT
        # The last reverse pass and its inputs. A second difference step on its paths reuses it.
        self._last_pass: tuple[Any, Array] = None, np.zeros(0)

    @staticmethod
    def is_large_for(watched: WatchedVariable, point_count: int) -> bool:
        """Whether reverse mode costs less than a difference in each entry of `watched`."""
        entry_count = watched.value.size
        has_few_scalars = entry_count == watched.differentiated_count <= MAX_DIFFERENCED_SCALARS
        return entry_count > MAX_ENTRIES_PER_POINT * point_count and not has_few_scalars

    @property
    def scale(self) -> Array:
        return np.tile(self.magnitudes, (self.output_count, 1))

    def sample(
        self, batch: Batch, scheme: PathScheme, method: DerivativeMethod
    ) -> tuple[Array, Array]:
        length = method.difference_step * method.step_factor * self.magnitudes
        if not self.may_reverse:
            means = np.stack(
                [self._compute_difference(batch, scheme, step) for step in np.diag(length)], -1
            )
            return (means / length,) * 2
        variate = (
            self.sample_variate(batch, scheme, method) if method.reverse else np.zeros(length.size)
        )
        signs = np.random.default_rng([batch.seed, 3]).choice([-1, 1], length.size)
        residual = self._compute_difference(batch, scheme, signs * length) - variate @ (
            signs * length
        )
        means = variate + residual[..., None] * signs / length
        return means, variate if method.reverse else means

    def sample_variate(self, batch: Batch, scheme: PathScheme, method: DerivativeMethod) -> Array:
        if not method.reverse:
            return super().sample_variate(batch, scheme, method)
        key = batch.seed, id(scheme.level), scheme.combination.tobytes()
        if key != self._last_pass[0]:
            self._last_pass = key, self.readout.differentiate(batch, scheme)[1]
        return np.asarray(self._last_pass[1].reshape(1, 1, -1) / batch.x.shape[1])

    def _compute_difference(self, batch: Batch, scheme: PathScheme, step: Array) -> Array:
        ends = []
        for sign in (1, -1):
            with self.watched_variable.perturb(sign * step):
                ends.append(self.readout(batch, scheme).mean(1))
        difference, weights = (ends[0] - ends[1]) / 2, self.readout.point_weights
        return np.asarray(difference if weights is None else difference @ weights[:, None])


def _average_repeats(rows: Array) -> Array:
    """Average over the repeats in float64, since a long float32 sum loses digits."""
    return np.asarray(rows.mean(1, dtype=np.float64))


def _average_outer_products(left: Array, right: Array) -> Array:
    """Return the mean outer product over the repeats, `[group, point, i, j]`."""
    total = left.transpose(0, 2, 3, 1) @ right.astype(left.dtype, copy=False).transpose(0, 2, 1, 3)
    return np.asarray(total, np.float64) / left.shape[1]
