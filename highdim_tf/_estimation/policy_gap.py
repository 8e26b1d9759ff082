"""Measure the suboptimality of the control search, where the optimum has no closed form."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards


def estimate_search_gap(
    engine: Engine, s: float, evaluation: dict[str, Shards], weight: Array
) -> float:
    """Return the `weight`ed gain in the Hamiltonian from a far longer search at `evaluation`."""
    hamiltonian = engine.equation.hamiltonian
    if not (hamiltonian and hamiltonian.is_searched):
        return 0.0
    arguments = {name: evaluation[name] for name in ("x", "u", "gradient")}
    gaps = engine.run(_compute_gap, t=engine.equation.to_time(s, 1), **arguments)["gap"].values()
    return float(weight @ np.where(np.isfinite(gaps), gaps, 0))


def _compute_gap(equation: Equation, t: Tensor, x: Tensor, u: Tensor, gradient: Tensor) -> Tensors:
    assert equation.hamiltonian
    gap = equation.hamiltonian.compute_search_gap({"t": t, "x": x, "u": u, "grad_u": gradient})
    return {"gap": tf.cast(gap, tf.float64)}
