"""Export the step kernels of real solves as StableHLO, and time them as the library runs them.

python -m benchmarks.accelerator.export OUTPUT_DIRECTORY

Each file holds a program for `ROW_COUNT` paths, with the inputs and outputs of the rows that the
solve used. `benchmarks.accelerator.replay` repeats those rows.
"""

import argparse
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import highdim_tf as hd
from benchmarks import harness
from benchmarks.suite import desk
from benchmarks.suite.coupled import FAMILIES
from highdim_tf._simulation.blocks import ensure_compiled
from highdim_tf._simulation.kernel_cache import Kernels
from highdim_tf._simulation.replicas import Shards

ROW_COUNT, TIMING_COUNT = 2**18, 9
# The CPU is timed at its best among these multiples of the solve's batch.
CPU_REPEATS = (1, 4, 16)
# The problem, and the kernel that takes its steps.
CASES = {
    "ring_residual": (lambda: FAMILIES["ring"](20, 0)[0], "step_residual"),
    "allen_cahn_residual": (hd.problems.allen_cahn, "step_residual"),
    "heston_payoff": (desk.WILD_HESTON.problem, "_step"),
}


class _KernelCalledError(Exception):
    """Ends a solve, with the arguments of `Kernels.run`."""


def record_call(problem: hd.PIDEProblem, kernel_name: str) -> tuple[Any, ...]:
    """Return the arguments of the third call of `kernel_name`, when the paths have spread out."""
    run, calls = Kernels.run, []

    def run_or_stop(kernels: Kernels, function: Any, model: Any = None, /, **named: Any) -> Any:
        if getattr(function, "__name__", "") == kernel_name:
            calls.append((kernels.equation, function, model, named))
            if len(calls) == 3:
                raise _KernelCalledError
        return run(kernels, function, model, **named)

    with mock.patch.object(Kernels, "run", run_or_stop), suppress(_KernelCalledError):
        hd.solve(problem, rtol=3e-3, seed=0)
    return calls[-1]


def export_case(name: str, output_directory: Path) -> None:
    build_problem, kernel_name = CASES[name]
    equation, function, model, named = record_call(build_problem(), kernel_name)
    arrays, flags = {}, {}
    for key, value in named.items():
        if isinstance(value, bool):
            flags[key] = value and key != "xla"
        elif isinstance(value, dict):
            arrays[key] = {k: _to_array(v) for k, v in value.items() if v is not None}
        elif value is not None:
            arrays[key] = _to_array(value)

    def run_kernel(*inputs: tf.Tensor) -> list[tf.Tensor]:
        arguments = tf.nest.pack_sequence_as(arrays, inputs) | flags
        outputs = ensure_compiled(function)(equation, *filter(None, [model]), **arguments)
        return tf.nest.flatten(outputs)

    inputs = tf.nest.flatten(arrays)
    outputs = run_kernel(*inputs)
    row_count = len(outputs[0])

    def list_tilings(repeats: int) -> list[list[int]]:
        return [[repeats if size == row_count else 1 for size in each.shape] for each in inputs]

    def tile_inputs(repeats: int) -> list[tf.Tensor]:
        return [tf.constant(a) for a in map(np.tile, inputs, list_tilings(repeats), strict=True)]

    compiled = tf.function(run_kernel, jit_compile=True, autograph=False)
    tiled = tile_inputs(ROW_COUNT // row_count)
    constants = compiled.get_concrete_function(*tiled).captured_inputs
    tilings = list_tilings(ROW_COUNT // row_count) + [[1] * each.ndim for each in constants]
    np.savez_compressed(
        output_directory / f"{name}.npz",
        program=compiled.experimental_get_compiler_ir(*tiled)(stage="stablehlo"),
        **{f"input{index}": each for index, each in enumerate([*inputs, *constants])},
        **{f"tiling{index}": np.array(each, int) for index, each in enumerate(tilings)},
        **{f"output{index}": each for index, each in enumerate(outputs)},
    )

    def measure_rate(run: Any, repeats: int) -> float:
        batch = tile_inputs(repeats)
        seconds = median(harness.timed(run, *batch)[1] for _ in range(TIMING_COUNT))
        return repeats * row_count / seconds

    rates = (max(measure_rate(run, k) for k in CPU_REPEATS) for run in (run_kernel, compiled))
    harness.row(name, *(f"{rate:.3g}" for rate in rates))


def _to_array(value: Any) -> np.ndarray:
    return np.asarray(value[0] if isinstance(value, Shards) else value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    harness.start_table("Kernel", "CPU steps/s", "With XLA")
    for name in CASES:
        export_case(name, output_directory)


if __name__ == "__main__":
    main()
