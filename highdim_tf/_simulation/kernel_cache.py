"""A least-recently-used cache of traced kernels, keyed by the equation's code fingerprint.

Equations that differ only in run-time constants share an entry. So do solves in several threads,
and entries must therefore hold no state of a solve.
"""

import copy
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from highdim_tf._core.constants import get_code
from highdim_tf._core.types import Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._model.approximant import Approximant
from highdim_tf._simulation.blocks import ensure_compiled
from highdim_tf._simulation.replicas import Replicas, Shards

# Enough to alternate among a few equations; each holds several MB of compiled code.
CACHED_EQUATIONS = 8
# Each entry holds `Equation.traces`, `Equation.call_counts` and the `Replicas`.
_cache: OrderedDict[tuple[Any, ...], tuple[Any, Any, Replicas]] = OrderedDict()
_lock = threading.Lock()


def get_kernels(equation: Equation, strategy: tf.distribute.Strategy) -> Kernels:
    """Return the kernels of `equation`, which share their traces with the cache."""
    view, watched = copy.copy(equation), equation.watched_variable
    view.kernel_fingerprint = equation.code_fingerprint
    key = (get_code(view.kernel_fingerprint), watched.layout if watched else (), strategy)
    with _lock:
        if key not in _cache:
            _cache[key] = {}, Counter(), Replicas(strategy)
        _cache.move_to_end(key)
        view.traces, view.call_counts, replicas = _cache[key]
        while len(_cache) > CACHED_EQUATIONS:
            _cache.popitem(last=False)
    return Kernels(view, replicas)


class Kernels:
    """Runs graph functions for one equation on the replicas.

    They may depend only on what `Equation.code_fingerprint` covers; the rest must be arguments.
    """

    def __init__(self, equation: Equation, replicas: Replicas) -> None:
        self.equation, self.replicas = equation, replicas

    def run(
        self,
        function: Callable[..., Tensors],
        approximant: Approximant | None = None,
        /,
        **arguments: Any,
    ) -> dict[str, Shards]:
        kernel = ensure_compiled(function)

        def run_shard(**inputs: Any) -> Tensors:
            return kernel(self.equation, *filter(None, [approximant]), **inputs)

        return self.replicas.run(run_shard, arguments)
