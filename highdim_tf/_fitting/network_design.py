"""The space-time network's time grid, time modes, initial weights and weight scales."""

from itertools import pairwise

import numpy as np
from numpy.polynomial.legendre import legvander

from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import get_breakpoints
from highdim_tf._model.network import TANH_SCALE

# Up to this many breakpoints each get a mode with a kink there. More are too dense to matter
# singly.
MAX_KINK_MODES = 8
# In low dimension a steep unit can resolve a crease of u; in high dimension it only adds noise. So
# units start up to 1 + this / d times steeper than usual.
MAX_STEEPNESS = 6
# Weights per mode, and the dense layers' kernels.
MODE_WEIGHTS = ("affine", "linear", "ridges", "quadratic", "biases", "heads")
TRAINED_WEIGHTS = (*MODE_WEIGHTS, "first", "from_features", "second")
HIDDEN_WEIGHTS = ("biases", "first", "from_features", "second")
DENSE_WEIGHTS = (*HIDDEN_WEIGHTS, "heads")


def make_graded_grid(equation: Equation, steps: int) -> Array:
    """Return a grid of about `steps` steps, which shorten towards g and each exercise date.

    u is roughest there, and a label's noise is the step times u's third derivative.
    """
    pieces = []
    for start, end in pairwise(get_breakpoints(equation)):
        count = int(np.ceil(steps * (end - start) / equation.horizon - 1e-6))
        is_rough = end == equation.horizon or equation.is_time_in(end, equation.exercise_times)
        pieces.append(end - (end - start) * np.linspace(1, 0, count + 1)[:-1] ** (1 + is_rough))
    return np.concatenate([[0], *pieces, [equation.horizon]])[1:]


def build_time_modes(
    equation: Equation, nodes: Array, polynomials: int, kinked: bool, stiffness: float
) -> Array:
    """Return `[node, mode]`: orthogonal functions that vanish at g.

    Raising `polynomials` appends columns, and leaves the others unchanged.
    """

    def evaluate_raw_modes(s: Array) -> Array:
        age = (1 - s / equation.horizon).clip(0)
        # A strong control flattens g within a short time, as in a Riccati equation.
        warped = np.log1p(stiffness * age) / np.log1p(stiffness) if stiffness else age
        # A kink is smoothed over a width that grows like the square root of the time.
        warped = np.sqrt(warped) if kinked else warped
        columns = [warped[:, None] * legvander(2 * warped - 1, polynomials - 1)]
        kink_times = 1 - equation.breakpoints / equation.horizon
        kink_times = kink_times[:: -(-len(kink_times) // MAX_KINK_MODES) or 1]
        columns.insert(0, (age[:, None] - kink_times[(kink_times > 0) & (kink_times < 1)]).clip(0))
        dates = np.union1d(equation.exercise_times[equation.exercise_times > 0], equation.horizon)
        if len(dates) > 1:
            # Going back in time, each date restarts such a smoothing.
            next_date = np.searchsorted(dates, s + 1e-6 * equation.horizon).clip(0, len(dates) - 1)
            time_to_date = (dates[next_date] - s).clip(0) / np.diff(dates, prepend=0)[next_date]
            sawtooth_modes = (time_to_date**0.5, time_to_date, time_to_date**0.5 * age)
            columns.insert(0, np.stack(sawtooth_modes, 1))
        return np.concatenate(columns, 1)

    sample = evaluate_raw_modes(make_graded_grid(equation, 64))
    gram = sample.T @ sample / len(sample)
    factor = np.linalg.cholesky(gram + 1e-9 * np.eye(len(gram)))
    # Later modes are smaller in a smooth function, so they take smaller steps.
    return np.asarray(
        np.linalg.solve(factor, evaluate_raw_modes(nodes).T).T / np.arange(1, len(gram) + 1) ** 0.5
    )


def build_ridge_powers(degree: int) -> Array:
    """Return `[power, degree]`: polynomials whose derivatives are orthogonal under a normal law."""
    z, degrees = np.linspace(-4, 4, 401), np.arange(1, degree + 1)
    squashed, weight = np.tanh(TANH_SCALE * z)[:, None], np.exp(-(z[:, None] ** 2) / 4)
    derivatives = TANH_SCALE * degrees * squashed ** (degrees - 1) * (1 - squashed**2)
    triangle = np.linalg.qr(derivatives * np.sqrt(weight / weight.sum()))[1]
    return np.asarray(np.linalg.inv(triangle) / degrees**0.5)


def initialise_weights(
    blocks: Array, importance: Array, modes: int, units: int, degree: int, rng: np.random.Generator
) -> Arrays:
    """Return initial weights that reproduce g. `blocks` counts the coordinates of each kind."""
    state_dim, coordinate_count = blocks[0], blocks.sum()
    shapes = {
        "affine": (1, 2),
        "linear": (1, coordinate_count),
        "ridges": (degree, coordinate_count),
    }
    shapes |= {"quadratic": (state_dim, state_dim), "biases": (2, units), "heads": (2, units)}
    weights = {name: np.zeros((modes, *shape)) for name, shape in shapes.items()}
    for name, std in _compute_kernel_scales(blocks, importance, units).items():
        weights[name] = std * rng.standard_normal((len(std), units))
    steepness = (1 + MAX_STEEPNESS / state_dim) ** rng.random(units)
    weights["first"] *= steepness
    weights["biases"][:1] = rng.normal(0, 0.5, (2, units)) * [steepness, np.ones(units)]
    return weights


def embed_weights(old: Arrays, new: Arrays) -> Arrays:
    """Return `new` with `old` in the leading entries, so the function is unchanged."""
    weights = {name: array.copy() for name, array in new.items()}
    weights["second"][:, : len(old["second"])] = 0
    for name, array in weights.items():
        array[tuple(map(slice, old[name].shape))] = old[name]
    return weights


def compute_step_scales(blocks: Array, importance: Array, units: int, amplitude: float) -> Arrays:
    """Return the expected magnitude of each weight, if u varies by `amplitude`.

    Any one block of coordinates might account for all of that, in equal parts.
    """
    per_coordinate = amplitude / np.sqrt(np.repeat(blocks, blocks))
    magnitudes = {
        "affine": [0, 4],
        "linear": per_coordinate,
        "ridges": per_coordinate / 2,
        "biases": 1,
    }
    magnitudes |= {"quadratic": 2 * amplitude / blocks[0], "heads": amplitude / np.sqrt(2 * units)}
    magnitudes |= _compute_kernel_scales(blocks, importance, units)
    return {name: np.asarray(magnitude, float) for name, magnitude in magnitudes.items()}


def _compute_kernel_scales(blocks: Array, importance: Array, units: int) -> Arrays:
    """Return standard deviations `[input, 1]` per dense kernel, for pre-activations of order 1."""
    return {
        "first": 0.7 / np.sqrt(np.repeat(blocks, blocks) * len(blocks))[:, None],
        "from_features": 0.5 * importance[:, None] / (np.linalg.norm(importance) or 1),
        "second": np.full((units, 1), 1 / np.sqrt(units or 1)),
    }
