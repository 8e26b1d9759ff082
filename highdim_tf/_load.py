"""Open saved solutions."""

import os
from typing import Any

from highdim_tf._core import checks
from highdim_tf._coupling.population import POPULATION_KEY, decode_population
from highdim_tf._coupling.solution import create_solution
from highdim_tf._density.record import DENSITY_KEY, DensityRecord, decode_record
from highdim_tf._density.solution import DensitySolution
from highdim_tf._solution import storage
from highdim_tf._solution.solution import PIDESolution
from highdim_tf._solution.system import SystemSolution


def load(path: str | os.PathLike[str]) -> Any:
    """Return the `PIDESolution`, `SystemSolution` or `DensitySolution` that `save` wrote."""
    checks.check_keras_backend()
    loaded = storage.load(path, {DENSITY_KEY: decode_record, POPULATION_KEY: decode_population})
    if isinstance(loaded, DensitySolution):
        return loaded
    if isinstance(loaded, DensityRecord):
        return DensitySolution(loaded)
    if isinstance(loaded, dict):
        return SystemSolution({name: PIDESolution(record) for name, record in loaded.items()})
    return create_solution(loaded)
