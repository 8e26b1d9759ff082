"""What a `DensitySolution` knows, and its saved form."""

import copyreg
import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from highdim_tf._core import archive
from highdim_tf._core.stats import SolveStats, select_fields
from highdim_tf._core.types import Arrays
from highdim_tf._density.history import History
from highdim_tf._density.model import DensityModel
from highdim_tf._density.snapshot import Snapshot
from highdim_tf._solution import storage

# The manifest of a density has this key, which earlier releases report as a damaged file.
DENSITY_KEY, ARRAYS = "density", "density.npz"


@dataclass
class DensityRecord:
    """The settings and results of a solve. Later requests add to the last three fields.

    Attributes:
        ts: The times at which `save` completes the results; `[t0]` for an infinite span.
        growth_rate: For an infinite span, its value and error.
        has_finite_mass: Whether the mass at the end has a finite, positive value or limit.
        snapshots: The populations, by time.
        models: The fitted densities, by time; None where p has no density.
    """

    dim: int
    tspan: list[float]
    ts: list[float]
    dtype: str
    rtol: float
    atol: float
    seed: int
    seconds: float
    message: str
    stats: SolveStats
    growth_rate: list[float] | None
    has_finite_mass: bool
    snapshots: dict[float, Snapshot]
    models: dict[float, DensityModel | None] = field(default_factory=dict)
    history: History | None = None


def pack_record(record: DensityRecord) -> bytes:
    arrays: Arrays = {}
    for index, snapshot in enumerate(record.snapshots.values()):
        arrays |= {f"snapshot{index}/{k}": a for k, a in snapshot.to_arrays().items()}
    for index, model in enumerate(record.models.values()):
        arrays |= {f"model{index}/{k}": a for k, a in (model.to_arrays() if model else {}).items()}
    if record.history:
        arrays |= {f"history/{k}": a for k, a in record.history._asdict().items()}
    settings = vars(record) | {
        "stats": dataclasses.asdict(record.stats),
        "snapshots": list(record.snapshots),
        "models": list(record.models),
        "history": None,
    }
    manifest = json.dumps({"format": storage.FORMAT_VERSION, DENSITY_KEY: settings}).encode()
    return archive.pack_zip({storage.MANIFEST: manifest, ARRAYS: archive.pack_arrays(arrays)})


def decode_record(manifest: dict[str, Any], members: dict[str, bytes]) -> DensityRecord:
    settings, arrays = manifest[DENSITY_KEY], archive.unpack_arrays(members[ARRAYS])
    snapshots = {
        float(t): Snapshot.from_arrays(archive.select_by_prefix(arrays, f"snapshot{index}/"))
        for index, t in enumerate(settings["snapshots"])
    }
    models = {
        float(t): DensityModel.from_arrays(own) if own else None
        for index, t in enumerate(settings["models"])
        for own in [archive.select_by_prefix(arrays, f"model{index}/")]
    }
    history = archive.select_by_prefix(arrays, "history/")
    numbers = np.array([settings[name] for name in ("rtol", "atol", "seconds")], np.float64)
    settings |= dict(zip(("rtol", "atol", "seconds"), numbers.tolist(), strict=True))
    settings |= {"stats": SolveStats.from_dict(settings["stats"]), "snapshots": snapshots}
    settings |= {"models": models, "history": History(**history) if history else None}
    return DensityRecord(**select_fields(DensityRecord, settings))


def unpack_record(packed: bytes, source: str) -> Any:
    """Return the record in a saved solution of any kind."""
    return storage.unpack(packed, source, {DENSITY_KEY: decode_record})


# A pickle holds the saved form, which every later release opens.
copyreg.pickle(DensityRecord, lambda record: (unpack_record, (pack_record(record), "The pickle")))
