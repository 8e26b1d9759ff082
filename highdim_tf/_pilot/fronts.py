"""Search for fronts that travel to x0 from where no path goes.

A reaction with an unstable range of u, such as a bistable one, carries data much further than the
diffusion does. The linearisation around x0 does not show this, so the nonlinear equation is solved
on a grid along the lines from x0 toward such data: once with them, and once without.
"""

from itertools import product

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.front import Front
from highdim_tf._equation.grid import make_pilot_grid, subdivide_grid
from highdim_tf._pilot import cross_entropy
from highdim_tf._pilot.line_solver import LineSolver, expand_components, linearise_source
from highdim_tf._pilot.pilot_paths import run_on_host
from highdim_tf._runtime.job import Job
from highdim_tf._simulation import model_eval
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.paths import PayoffAccumulator, simulate_paths

# Paths are sampled at these multiples of the true noise. The first is that of ordinary paths.
NOISE_SCALES = np.array([1.0, 3.0, 8.0, 20.0])
# Elements in the states of each sample, and the limits on its path count.
STATE_ELEMENTS, PATH_COUNTS = 2**13, (16, 256)
# Values of u at which dF/du is evaluated, and the states for each.
LEVEL_COUNT = 32
# No front forms unless a disturbance can grow by e to this power over the span.
MIN_GROWTH = 2.0
# Training paths reach this many standard deviations.
SAMPLED_RADIUS = 2.5
# Data beyond that radius matter if they change u by this fraction of their height, within this
# fraction of a line from x0. The leading edge of a front that is so near may exceed the tolerance.
MIN_EFFECT, NEAR_FRACTION = 0.05, 0.1
# Two directions with a larger cosine give the same line.
MAX_COSINE = 0.9
# g is concentrated if its mean over an integral's domain is below this fraction of its maximum.
MIN_FILLED_FRACTION = 0.1


def search_fronts(job: Job) -> None:
    """Set `fronts` of the job's equation, and add the reaction's growth rate to its rates."""
    equation, source = job.engine.equation, job.engine.equation.source
    reads_gradient = bool({"grad_u", "grad_u_y"} & source.names or equation.feedback)
    if source.is_zero or reads_gradient or equation.is_affine or equation.fronts is not None:
        return
    result = job.run_checkpointed(f"fronts{equation.horizon:.6g}", lambda: _FrontSearch(job).run())
    equation.fronts = [
        Front(mode, *values) for mode, values in zip(result["modes"], result["values"], strict=True)
    ]
    equation.rate_profile = equation.rate_profile.with_min_rate(float(result["rate"]))


class _FrontSearch:
    """A mode is a Brownian end point, followed by a displacement by kernels and jumps if any."""

    def __init__(self, job: Job) -> None:
        self.engine, self.rng = job.engine.with_sampling(1, None), job.create_rng("fronts")
        equation = self.equation = job.engine.equation
        self.noise_dim, self.component_count = (
            equation.diffusion.noise_dim,
            equation.component_count,
        )
        self.path_count = int(np.clip(STATE_ELEMENTS // equation.state_dim, *PATH_COUNTS))
        # x0 in each component, and the component that each path starts in.
        self.starts = expand_components(equation, equation.centre[None])
        self.carriers = np.arange(self.path_count) % self.component_count
        self._measure_nonlocal_motion()

    def run(self) -> Arrays:
        """Return the `modes` and `values` of the fronts, and the growth `rate` to resolve."""
        if self._integrates_concentrated_data():
            return {"modes": np.zeros(0), "values": np.zeros(0), "rate": np.zeros(())}
        mode_dim = self.noise_dim + self.equation.state_dim * bool(self.nonlocal_deviation.any())
        shape = len(NOISE_SCALES), self.path_count, mode_dim
        modes = NOISE_SCALES[:, None, None] * self.rng.standard_normal(shape)
        ends, data = self._simulate_straight_paths(modes)
        medians = np.median(finite_or_zero(data[0]), 0)
        changes = finite_or_zero(data - medians)
        rates = np.array(
            [self._find_growth_rate(*each, medians) for each in zip(ends, changes, strict=True)]
        )
        rate = rates[0] * (np.ptp(changes[0], 0) > MIN_EFFECT * np.ptp(changes, (0, 1))).any()
        # By the comparison principle, data reach x0 from at most this many standard deviations.
        growths = rates * self.equation.horizon
        radii = np.sqrt(2 * growths) + SAMPLED_RADIUS
        own = int(self.equation.centre[-1]) if self.equation.coupling else 0
        found_modes, found_values = [], []
        for index in np.flatnonzero((growths > MIN_GROWTH) & (radii > NOISE_SCALES))[-1:]:
            for carrier, direction, distance in self._find_directions(modes[index], changes[index]):
                line = self._build_line(carrier, direction, radii[index], rates[index])
                # Training covers the paths' ends, and one draw of y from there.
                variance = finite_or_zero((ends[0] - self._displace(modes[0])) @ line.normal).var()
                variance += self.draw_variance @ line.normal**2
                with np.errstate(all="ignore"):
                    u = line.solve(SAMPLED_RADIUS * variance**0.5)[:, own]
                effects = np.abs(u[0] - u[1])[np.abs(line.offsets) <= NEAR_FRACTION * line.radius]
                if effects.max() > MIN_EFFECT * max(
                    np.abs(changes[index, :, own]).max(), np.ptp(u[0])
                ):
                    distance = np.clip(distance, SAMPLED_RADIUS, radii[index])
                    found_modes.append(distance * direction[: self.noise_dim])
                    found_values.append(u[:, u.shape[1] // 2])
                    rate = max(rate, rates[index])
        result = {"modes": np.array(found_modes), "values": np.array(found_values)}
        return self.engine.replicas.broadcast(result | {"rate": np.array(rate)})

    def _integrates_concentrated_data(self) -> bool:
        """Whether an `Integral` would multiply a constant u by far more volume than g fills.

        The search assumes that u is constant across a line, so it does not apply to such a density.
        """
        equation = self.equation
        for term in equation.source.terms:
            if term.is_integral and not term.shifted:
                y, seed = (
                    self.starts[self.carriers],
                    self.rng.integers(2**31, size=2, dtype=np.int32),
                )
                y[1:, : equation.dim] = term.sample(len(y) - 1, seed)
                g = np.abs(run_on_host(self.engine, model_eval.evaluate_g, y)["u"])
                is_concentrated = term.is_unbounded or g.mean() < MIN_FILLED_FRACTION * g.max()
                if self.engine.replicas.sum_workers(is_concentrated):
                    return True
        return False

    def _find_directions(self, modes: Array, changes: Array) -> list[tuple[int, Array, float]]:
        """Return the carrier, unit mode and distance of each rise and fall of the data."""
        results: list[tuple[int, Array, float]] = []
        for column, sign in product(changes.T, (1, -1)):
            if not (is_hit := sign * column > np.abs(column).max() / 4).any():
                continue
            carrier = int(np.bincount(self.carriers[is_hit]).argmax())
            direction = cross_entropy.fit_normal(modes[is_hit], sign * column[is_hit])[0]
            direction /= np.linalg.norm(direction) + 1e-300
            if all(direction @ other < MAX_COSINE for _, other, _ in results):
                results.append((carrier, direction, np.abs(modes[is_hit] @ direction).min()))
        return results

    def _measure_nonlocal_motion(self) -> None:
        """Set how far kernels and jumps carry u over the span, and how far one draw of y does."""
        equation, x = self.equation, self.starts[self.carriers]
        variance, self.draw_variance = np.zeros((2, equation.state_dim))
        self.exchange_rate = equation.exchange_rate
        if any(term.shifted for term in equation.source.terms):
            g = run_on_host(self.engine, model_eval.evaluate_g, self.starts)["u"]
            points = x[: 1 + self.path_count // self.component_count]
            x_all, targets = self._linearise(equation.horizon / 2, points, g[None])
            is_shifted = [term.shifted for term in equation.source.terms] + [True] * len(targets)
            for (y, derivative), shifted in zip(targets[1:], is_shifted, strict=False):
                squares = finite_or_zero((y - x_all) ** 2) * shifted
                variance += np.abs(derivative) @ squares / len(y)
                self.draw_variance = np.maximum(self.draw_variance, squares.mean(0))
                self.exchange_rate += np.abs(derivative).mean() * shifted
        if jumps := equation.jump_process:
            seed = self.rng.integers(2**31, size=2, dtype=np.int32)
            (z,) = jumps.sizes("z", count=np.int32(len(x)), seed=seed)
            squares = (jumps.apply.traced("value", x=x, z=z)[0] - x[:, : equation.dim]) ** 2
            rate = np.reshape(jumps.rate(equation.to_time(equation.horizon / 2), x), (-1, 1))
            variance[: equation.dim] += np.mean(finite_or_zero(rate * np.asarray(squares)), 0)
        variance[equation.dim :] = 0
        self.nonlocal_deviation = np.sqrt(variance * equation.horizon)

    def _displace(self, modes: Array) -> Array:
        """Return the displacement that `modes` assign to kernels and jumps."""
        tail = modes[..., self.noise_dim :]
        return np.asarray(self.nonlocal_deviation * (tail if tail.size else 0))

    def _simulate_straight_paths(self, modes: Array) -> tuple[Array, Array]:
        """Return the ends of the paths that go straight to `modes`, and each component's data.

        The data are g, or the boundary value for a path that has left the domain.
        """
        engine, equation, device_count = (
            self.engine,
            self.equation,
            self.engine.replicas.local_count,
        )
        shape, carriers = modes.shape[:2], np.tile(self.carriers, len(modes))
        modes = np.concatenate(modes)
        starts = equation.confine(
            (self.starts[carriers] + self._displace(modes)).astype(engine.dtype)
        )
        x = engine.to_device(np.tile(starts, (device_count, 1)), device_count)
        nodes = make_pilot_grid(equation, 4)
        noise = Noise(subdivide_grid(nodes, equation.substeps), [])
        if equation.jump_process:
            noise = engine.sample_noise(x, noise.fine_nodes, self.rng)
        velocity = np.tile(modes[:, : self.noise_dim], (device_count, 1)) / equation.horizon**0.5
        noise.increments = [
            engine.to_device(velocity * step, device_count) for step in np.diff(noise.fine_nodes)
        ]
        x, payoff, _ = simulate_paths(engine, nodes, x, noise, PayoffAccumulator())
        ends = x.values()[: len(modes)]
        g = run_on_host(engine, model_eval.evaluate_g, expand_components(equation, ends))["u"]
        data = g.reshape(self.component_count, -1).T.astype(np.float64)
        data[range(len(modes)), carriers] = payoff[: len(modes)]
        return ends.reshape(*shape, -1), data.reshape(*shape, -1)

    def _linearise(
        self, s: float, x: Array, levels: Array
    ) -> tuple[Array, list[tuple[Array, Array]]]:
        """Linearise F at `x` around each constant u in `levels`, `[level, component]`.

        Return the states, `[level * component * row, state_dim]`, and a pair (y, dF/du(y)) for each
        state y at which F reads u. The first is x itself.
        """
        states = np.tile(expand_components(self.equation, x), (len(levels), 1))
        weights = {
            "table": np.stack([levels, levels], 2),
            "variants": np.repeat(
                np.arange(len(levels), dtype=np.int32), len(states) // len(levels)
            ),
            "origin": 0 * self.equation.centre,
            "normal": 0 * self.equation.centre,
            "is_local": np.array(True),
        }
        terms = linearise_source(
            self.engine, s, states, np.repeat(levels, len(x)), weights, self.rng
        )
        targets = [(states, terms.get("rate", np.zeros(len(states))))]
        targets += [
            (terms[f"y{k}"], terms[f"nonlocal_rate{k}"])
            for k in range(self.equation.source.nonlocal_count)
        ]
        return states, [(y, finite_or_zero(derivative)) for y, derivative in targets]

    def _find_growth_rate(self, x: Array, changes: Array, medians: Array) -> float:
        """Return the largest real eigenvalue of dF/du at typical `x`, or 0.

        u is constant in x, and lies between `medians` and the extremes of its `changes`.
        """
        count = self.component_count
        extremes = changes[np.r_[changes.argmin(0), changes.argmax(0)]]
        fractions = np.linspace(0, 1, max(LEVEL_COUNT // count, 4))
        levels = medians + np.concatenate(fractions[:, None, None] * extremes)
        x, rate = finite_or_zero(x[: max(LEVEL_COUNT // 2 // count, 1)]), 0.0
        for s in self.equation.horizon * np.array([0.2, 0.5, 0.8]):
            states, targets = self._linearise(s, x, levels)
            jacobians = np.zeros((len(states), count))
            for y, derivative in targets:
                jacobians[range(len(y)), y[:, -1].astype(int) if count > 1 else 0] += derivative
            jacobians = np.median(jacobians.reshape(len(levels), count, len(x), count), 2)
            rate = max(rate, float(np.linalg.eigvals(jacobians).real.max()))
        return rate

    def _build_line(self, carrier: int, direction: Array, radius: float, rate: float) -> LineSolver:
        """Return the line toward the unit mode `direction`, for the component `carrier`."""
        equation, start, noise = self.equation, self.starts[carrier], direction[: self.noise_dim]
        t, velocity = tf.constant(equation.to_time(0)), tf.constant(noise[None], equation.dtype)
        tangent = np.array(self._displace(direction))
        displacement = equation.diffusion.apply_sigma(t, tf.constant(start[None]), velocity)
        tangent[: equation.dim] += np.asarray(displacement)[0] * equation.horizon**0.5
        noise = noise / (np.linalg.norm(noise) + 1e-300)
        rate = max(rate, self.exchange_rate)
        return LineSolver(self.engine, self.rng, start, tangent, noise, radius, rate)
