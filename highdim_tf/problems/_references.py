"""Reference values: formulas where they exist, otherwise the table in values.json."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import resources

import numpy as np

from highdim_tf.problems._catalogue import resolve_size


@dataclass(frozen=True)
class Reference:
    """The reference value of a catalogue problem at its `x0`.

    Attributes:
        value: The expected `solve(problem).value`.
        uncertainty: An estimate of the absolute error of `value`, not a bound. It is 0 for a
            closed form and None where it is unknown.
        method: How the value was computed.
    """

    value: float
    uncertainty: float | None
    method: str


def reference(name: str, dim: int | None = None, horizon: float | None = None) -> Reference:
    """Return the reference value of `get(name, dim, horizon)`.

    Raises:
        ValueError: If there is none. The message lists the available sizes.
    """
    dim, horizon = resolve_size(name, dim, horizon)
    if name in _FORMULAS:
        return _FORMULAS[name](dim, horizon)
    table = json.loads((resources.files("highdim_tf.problems") / "values.json").read_text())[name]
    for known_dim, known_horizon, value, uncertainty in table["values"]:
        if known_dim == dim and math.isclose(known_horizon, horizon):
            return Reference(value, uncertainty, table["method"])
    available = ", ".join(f"({row[0]}, {row[1]})" for row in table["values"])
    raise ValueError(
        f"{name} has no reference at dim={dim}, horizon={horizon}. "
        f"Available (dim, horizon): {available}."
    )


def _replicator_mutator(dim: int, horizon: float) -> Reference:
    tanh = math.tanh(0.1 * horizon)
    variance = 0.1 * (0.05 + 0.1 * tanh) / (0.1 + 0.05 * tanh)
    method = (
        "Closed form: u stays a centred Gaussian density, whose variance obeys v' = 0.01 - v^2."
    )
    return Reference((2 * math.pi * variance) ** (-dim / 2), 0.0, method)


def _cole_hopf(strength: float, dim: int, horizon: float) -> Reference:
    """Evaluate exp(-strength u) = E[((1 + 2 T chi2_d) / 2)^-strength] by quadrature."""
    # In log chi2 the integrand is smooth and decays in both tails, so the trapezoidal rule is exact
    # to rounding error.
    log_chi2 = np.arange(-80, math.log(dim) + 5, 0.1 / math.sqrt(dim))
    chi2 = np.exp(log_chi2)
    log_weight = (dim * log_chi2 - chi2) / 2
    log_weight -= log_weight.max()
    tilted = log_weight - strength * np.log(0.5 + horizon * chi2)
    value = (np.logaddexp.reduce(log_weight) - np.logaddexp.reduce(tilted)) / strength
    return Reference(float(value), 1e-10, "Cole-Hopf transform and quadrature in one variable.")


_FORMULAS: dict[str, Callable[[int, float], Reference]] = {
    "replicator_mutator": _replicator_mutator,
    "hjb": partial(_cole_hopf, 1.0),
    "hjb_10": partial(_cole_hopf, 10.0),
    "hjb_20": partial(_cole_hopf, 20.0),
    "burgers_type": lambda *_: Reference(0.5, 0.0, "Closed form: u = sigmoid(t + mean x_i)."),
    "reaction_diffusion": lambda *_: Reference(
        1.6, 0.0, "Closed form: u = 1.6 + sin(sum x_i / sqrt(d)) exp((t - T) / 2)."
    ),
}
