"""A population's density, with error bounds that include the error of its policy."""

import json
from os import PathLike
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import archive
from highdim_tf._core.accuracy import Estimate
from highdim_tf._core.types import Array, Arrays, UserFunction
from highdim_tf._density import record as density_record
from highdim_tf._density.completion import DensityCompletion
from highdim_tf._density.record import DensityRecord
from highdim_tf._density.solution import DensitySolution
from highdim_tf._solution import storage

POPULATION_KEY, DENSITY_MEMBER, ERRORS_MEMBER = "population", "density.hdtf", "errors.npz"
MOMENTS = ("log_mass", "mean", "covariance")
# Draws that measure the standard deviation of a function.
DEVIATION_DRAW_COUNT = 4096


class Population(DensitySolution):
    """A density whose error bounds include `policy_errors`: those of `MOMENTS` at the times `t`."""

    def __init__(
        self,
        record: DensityRecord,
        policy_errors: Arrays,
        completion: DensityCompletion | None = None,
    ) -> None:
        super().__init__(record, completion)
        self._policy_errors = policy_errors
        missed = [name for name in MOMENTS if not self._estimate_moment(name, None).converged]
        self.converged, self.message = not missed, ""
        if missed:
            self.message = record.message or (
                f"The error of the population's {missed[0].removeprefix('log_')} misses its "
                "tolerance, because it includes the error of the equilibrium's policy. Loosen "
                "rtol, or raise max_seconds."
            )

    def expectation(self, function: UserFunction, t: float | None = None) -> Estimate:
        estimate, covariance = super().expectation(function, t), self.covariance(t).value
        # The changes of the mean and the covariance bound that of a smooth function.
        mean_error, covariance_error = (
            np.linalg.norm(self._get_policy_error(n, t)) for n in MOMENTS[1:]
        )
        fraction = mean_error / np.sqrt(np.trace(covariance) or 1)
        fraction += covariance_error / (np.linalg.norm(covariance) or 1)
        points = tf.constant(self.sample(DEVIATION_DRAW_COUNT, t, seed=0), self._record.dtype)
        values = np.asarray(function(points), np.float64)
        error = estimate.error + fraction * values.std(0)
        tolerance = (
            self._record.atol + self._record.rtol * np.linalg.norm(values) / len(values) ** 0.5
        )
        return Estimate(
            estimate.value, error, estimate.converged and bool(np.linalg.norm(error) <= tolerance)
        )

    def save(self, path: str | PathLike[str]) -> None:
        storage.write_archive(self.pack(), path)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack_population, (self.pack(),)

    def pack(self) -> bytes:
        """Return the contents of the saved file."""
        manifest = {"format": storage.FORMAT_VERSION, POPULATION_KEY: True}
        members = {
            storage.MANIFEST: json.dumps(manifest).encode(),
            DENSITY_MEMBER: density_record.pack_record(self._complete()),
            ERRORS_MEMBER: archive.pack_arrays(self._policy_errors),
        }
        return archive.pack_zip(members)

    def _get_policy_error(self, name: str, t: float | None) -> Array:
        """Return the larger of the errors at the measured times around `t`."""
        times, t = self._policy_errors["t"], self._record.tspan[1] if t is None else t
        position = np.interp(t, times, np.arange(len(times)))
        return np.asarray(self._policy_errors[name][[int(position), int(np.ceil(position))]].max(0))

    def _estimate_moment(self, name: str, t: float | None) -> Estimate:
        value, error, converged = super()._estimate_moment(name, t)
        error, record = error + self._get_policy_error(name, t), self._record
        snapshot = self._get_snapshots(self._resolve_time(t))[0][0]
        tolerance = snapshot.compute_tolerance(name, record.rtol, record.atol)
        return Estimate(value, error, converged and bool(np.linalg.norm(error) <= tolerance))


def decode_population(manifest: dict[str, Any], members: dict[str, bytes]) -> Population:
    record = density_record.unpack_record(members[DENSITY_MEMBER], "The population")
    return Population(record, archive.unpack_arrays(members[ERRORS_MEMBER]))


def unpack_population(packed: bytes) -> Any:
    return storage.unpack(packed, "The population", {POPULATION_KEY: decode_population})
