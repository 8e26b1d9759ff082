"""Initial guesses for the search over open-loop costates."""

import numpy as np
from numpy.polynomial.legendre import legvander

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays
from highdim_tf._pilot.rollout import Rollout

# The magnitudes of the costate, in standard units, at which the control's response is measured.
MAGNITUDES, PROBES_PER_MAGNITUDE = np.geomspace(1e-8, 1e6, 29), 4
# F is concave or convex in the gradient if this fraction of the responses have one sign.
SIGN_AGREEMENT = 0.95
# Random costates span at least the first ratio of magnitudes, and at most the second.
MIN_RANGE, MAX_RANGE = 30, 1e4
# The degree of a random costate in time.
DEGREE = 3
# The ray scan covers these distances, in standard deviations of the uncontrolled paths.
RAY_DISTANCES = np.geomspace(0.5, 1000, 48)
# Its number of random directions, and the limits on its element count and on its minima.
RANDOM_RAYS, MAX_RAY_ELEMENTS, MAX_RAY_MINIMA = 16, 2**20, 12
DRIFT_ITERATIONS = 5


class CostateSampler:
    """Samples initial costates. `sign` is +1 for minimisation, -1 for maximisation, else 0."""

    def __init__(
        self, rollout: Rollout, points: Array, scale: Array, rng: np.random.Generator
    ) -> None:
        """`points` sample the uncontrolled paths, and `scale` is their standard deviation."""
        self.rollout, self.scale, self.rng = rollout, scale, rng
        self.equation = equation = rollout.equation
        self.is_state = np.arange(equation.state_dim) < equation.dim
        shape = len(MAGNITUDES), PROBES_PER_MAGNITUDE, equation.state_dim
        costates = MAGNITUDES[:, None, None] * rng.standard_normal(shape) * self.is_state / scale
        x = points[rng.integers(len(points), size=shape[0] * shape[1])]
        self.probes = x, costates.reshape(x.shape)
        up, down = (rollout.evaluate_source(x, side * self.probes[1]) for side in (1, -1))
        response = finite_or_zero(up["control"].astype(np.float64) - down["control"]) / 2
        # A response below the rounding error of the control has no sign.
        response *= np.abs(response) > 1e-4 * np.abs(finite_or_zero(up["control"]))
        power = (response * self.probes[1]).sum(1)
        agreement = np.sign(power).sum() / max(np.count_nonzero(power), 1)
        self.sign = -float(np.sign(agreement)) * (abs(agreement) > 2 * SIGN_AGREEMENT - 1)
        self.is_linear = not power.any()

        # By magnitude: the displacement in standard units, and the control's cost, per coordinate.
        displacement = equation.horizon * np.abs(response / scale).reshape(shape).max(2).mean(1)
        self.control_costs = (
            equation.horizon * np.abs(power).reshape(shape[:2]).mean(1) / equation.dim
        )
        index = int(np.argmax(displacement >= min(2, displacement.max() / 2)))
        self.min_magnitude = float(MAGNITUDES[index])
        self.min_displacement = float(displacement[index])
        self.gradient_magnitude = float(
            np.median(np.abs(finite_or_zero(up["gradient"]) * scale).max(1))
        )

    def sample(self, count: int, uncontrolled: Arrays) -> Array:
        """Return random costates. `uncontrolled` is the rollout of the zero costate."""
        equation, rng, nodes = self.equation, self.rng, self.rollout.nodes
        adjoint = np.abs(finite_or_zero(uncontrolled["residuals"]) * self.scale).max()
        cost = np.abs(finite_or_zero(uncontrolled["values"][:, 0])).max()
        # Where g is flat, a control may still cost as much as the value that it could save.
        affordable = MAGNITUDES[np.argmax(self.control_costs >= (cost if cost > 1e-3 else 1))]
        high = max(5 * max(adjoint, self.gradient_magnitude), 2 * affordable)
        low = max(self.min_magnitude / 2, high / MAX_RANGE)
        magnitudes = np.geomspace(low, max(high, MIN_RANGE * low), count)[:, None, None]
        coefficients = rng.standard_normal((count, DEGREE + 1, equation.state_dim))
        coefficients *= rng.random((count, 1, 1)) ** (2 * np.arange(DEGREE + 1)[:, None])
        polynomials = legvander((nodes[1:] + nodes[:-1]) / equation.horizon - 1, DEGREE)
        return np.asarray(polynomials @ (magnitudes * coefficients * self.is_state / self.scale))

    def scan_rays(self, origin: Array) -> Array:
        """Return constant drifts to the local minima of the cost along rays from `origin`.

        Random costates in many dimensions miss a well that is narrow in all of them. The rays
        follow the axes, the diagonal, the gradient of g and the line to x = 0.
        """
        equation, rollout, rng = self.equation, self.rollout, self.rng
        axis_count = max(MAX_RAY_ELEMENTS // (2 * len(RAY_DISTANCES) * equation.state_dim), 1)
        axes = rng.permutation(equation.dim)[:axis_count, None] == np.arange(equation.state_dim)
        gradient = finite_or_zero(rollout.evaluate_source(origin[None], np.zeros(1))["gradient"])
        random = (
            rng.standard_normal((min(RANDOM_RAYS, axis_count), equation.state_dim)) * self.scale
        )
        rays = (
            np.vstack([axes, np.ones(equation.state_dim), gradient, origin, random]) * self.is_state
        )
        rays /= np.abs(rays / self.scale).max(1, keepdims=True) + 1e-300
        rays = np.concatenate([rays, -rays]).astype(equation.dtype)
        offsets = rays[:, None] * RAY_DISTANCES[:, None].astype(equation.dtype)
        points = (origin + offsets).reshape(-1, equation.state_dim).astype(equation.dtype)
        outputs = rollout.evaluate_source(np.asarray(equation.confine(points)), np.zeros(1))
        running = outputs["source"] * ("u" not in equation.source.names)
        costs = self.sign * (outputs["g"] + equation.horizon / 2 * running).reshape(len(rays), -1)
        inner, margin = costs[:, 1:-1], 1e-4 * np.abs(costs[:, 1:-1])
        is_minimum = (inner < costs[:, :-2] - margin) & (inner <= costs[:, 2:])
        ray, distance = np.nonzero(is_minimum)
        # A minimum behind a ridge comes first, since descent does not find it.
        has_ridge = np.fmax.accumulate(costs, 1)[ray, distance] > costs[ray, 0]
        order = np.lexsort((inner[ray, distance], ~has_ridge))[:MAX_RAY_MINIMA]
        drifts = offsets[ray[order], distance[order] + 1] / equation.horizon
        return np.repeat(drifts[:, None], rollout.step_count, 1)

    def match_drifts(self, start: Array, drifts: Array) -> Array:
        """Return costates whose controls approximate `drifts`, by the Barzilai-Borwein method."""
        rate = self.min_magnitude * self.equation.horizon / (self.min_displacement or 1)
        costates, rates = np.zeros(drifts.shape), np.full((len(drifts), 1, 1), rate)
        errors = drifts - finite_or_zero(self.rollout.integrate(start, costates)["controls"])
        for _ in range(DRIFT_ITERATIONS):
            costates = costates - self.sign * rates * errors / self.scale**2
            previous = errors
            errors = drifts - finite_or_zero(self.rollout.integrate(start, costates)["controls"])
            change = (previous - errors) / self.scale
            overlap = (previous / self.scale * change).sum((1, 2), keepdims=True)
            norm = np.square(change).sum((1, 2), keepdims=True)
            rates = rates * np.where(overlap > 0, np.minimum(overlap / norm, 10), 1)
            if np.abs(errors).sum() < 0.01 * np.abs(drifts).sum():
                break
        return costates
