"""Compile and time the files of `benchmarks.accelerator.export` on JAX's default device.

python -m benchmarks.accelerator.replay DIRECTORY
"""

import argparse
from itertools import count, takewhile
from pathlib import Path
from statistics import median

import jax
import numpy as np
from jax.extend import backend

from benchmarks import harness

TIMING_COUNT = 20


def replay_file(path: Path) -> None:
    archive, client = np.load(path), backend.get_backend()

    def read_arrays(prefix: str) -> list[np.ndarray]:
        names = takewhile(archive.__contains__, (f"{prefix}{index}" for index in count()))
        return [archive[name] for name in names]

    pairs = zip(read_arrays("input"), read_arrays("tiling"), strict=True)
    inputs = [jax.device_put(np.tile(array, tiling)) for array, tiling in pairs]
    executable, compile_seconds = harness.timed(
        client.compile_and_load,
        archive["program"].item(),
        client.devices()[:1],
        backend.get_compile_options(1, 1),
    )
    runs = (
        harness.timed(lambda: jax.block_until_ready(executable.execute(inputs)))[1]
        for _ in range(TIMING_COUNT)
    )
    seconds, outputs = median(runs), executable.execute(inputs)
    difference = max(
        harness.relative(np.asarray(actual)[-len(expected) :] - expected, expected)
        for actual, expected in zip(outputs, read_arrays("output"), strict=True)
        if expected.dtype.kind == "f" and expected.any()
    )
    device, rate = client.devices()[0].device_kind, len(outputs[0]) / seconds
    harness.row(path.stem, device, f"{compile_seconds:.1f}", f"{rate:.3g}", f"{difference:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    jax.config.update("jax_enable_x64", True)
    harness.start_table("Kernel", "Device", "Compile, s", "Steps/s", "Difference from the CPU")
    for path in sorted(parser.parse_args().directory.glob("*.npz")):
        replay_file(path)


if __name__ == "__main__":
    main()
