"""The training budget of the space-time network, and its predicted cost."""

import math
from dataclasses import dataclass

import numpy as np

from highdim_tf._fitting import network_design as design
from highdim_tf._fitting.descent import GROUPS_PER_STEP, PATHS_PER_GROUP
from highdim_tf._simulation.cost import PRODUCT_COST
from highdim_tf._simulation.engine import Engine

# Training uses as many time steps as the estimator, within these limits.
STEP_COUNT_RANGE = (16, 128)
# From this size on there are always enough labels for the dense layers.
DENSE_SIZE = 2
# From this size on, a training is long enough to repay compiling its steps with XLA. Labels
# are not compiled, since XLA would do so again for each seed or time that a graph uses as an index.
LONG_SIZE = 3
# The dense layers' units, the ridge polynomials' degree, and the passes over each round's labels,
# in a short training and in a long one.
UNIT_COUNTS, DEGREES, EPOCHS = (32, 64), (8, 13), (2, 3)
# Up to this state dimension u may have creases that only steep, bounded units resolve. Least
# squares then solves for the last layer, and trainings grow in paths more than in rounds.
MAX_SOLVED_DIM, SOLVED_ROUND_GROWTH = 5, 1.25
# The rounds at size 0. Each size multiplies them, the labels per round, and the time steps by these
# factors; the last only up to `MAX_PLANNED_STEPS`.
ROUND_COUNT, ROUND_GROWTH, LABEL_GROWTH, STEP_GROWTH, MAX_PLANNED_STEPS = 5, 1.7, 1.35, 1.15, 64
# The maximum number of elements in one round's labels, which with their evaluations must fit in
# memory.
TABLE_ELEMENTS = 2**25
# Per time step, a first training and estimate cost this much work and this many evaluations.
FORECAST_OVERHEAD, FORECAST_EVALUATIONS = 0.06, 12_000


@dataclass(frozen=True)
class TrainingPlan:
    """The hyperparameters at the level `size`. Each level takes 2.3 times the labels."""

    size: int
    paths: int
    # The optimizer's steps per round, and the rounds after the loss has plateaued.
    iterations: int
    rounds: int
    polynomials: int
    units: int
    degree: int
    uses_xla: bool

    @classmethod
    def from_size(cls, size: int, steps: int, state_dim: int, devices: int) -> TrainingPlan:
        steps, is_solved = max(steps, STEP_COUNT_RANGE[0]), solves_last_layer(state_dim)
        is_long = size >= LONG_SIZE and not is_solved
        round_growth = SOLVED_ROUND_GROWTH if is_solved else ROUND_GROWTH
        label_growth = LABEL_GROWTH * ROUND_GROWTH / round_growth
        # Low dimensions get more paths, since there a call's overhead exceeds its arithmetic.
        label_count = (
            np.clip(2**12 // state_dim, 128, 512) * STEP_COUNT_RANGE[0] * label_growth**size
        )
        requested_paths = label_count / steps / math.sqrt(devices)
        max_paths = TABLE_ELEMENTS // (3 * state_dim * steps)
        group_count = max(min(round(requested_paths), max_paths) // PATHS_PER_GROUP, 2)
        paths = group_count * PATHS_PER_GROUP
        return cls(
            size=size,
            paths=paths,
            iterations=math.ceil(EPOCHS[is_long] * group_count * steps / GROUPS_PER_STEP),
            rounds=round(ROUND_COUNT * round_growth**size * max(requested_paths / paths, 1)),
            polynomials=4 + min(size // 2 + int(math.log2(steps / STEP_COUNT_RANGE[0])), 6),
            units=UNIT_COUNTS[size >= LONG_SIZE + is_solved],
            degree=DEGREES[is_long],
            uses_xla=is_long,
        )


def solves_last_layer(state_dim: int) -> bool:
    """Whether the network has tanh units, and least squares may solve for its last layer."""
    return state_dim <= MAX_SOLVED_DIM


def count_steps(size: int, estimator_step_count: int) -> int:
    """Return the time steps of a training at `size`, whose bias must fall with its noise."""
    min_count = min(STEP_COUNT_RANGE[0] * STEP_GROWTH**size, MAX_PLANNED_STEPS)
    return int(np.clip(estimator_step_count, min_count, STEP_COUNT_RANGE[1]))


def estimate_training_work(engine: Engine) -> float:
    """Estimate the work of the first training run and its first error estimate."""
    equation = engine.equation
    step_count = len(design.make_graded_grid(equation, STEP_COUNT_RANGE[0])) - 1
    evaluation_cost = engine.estimate_step_cost() + 4 * PRODUCT_COST * equation.state_dim**2
    return step_count * (FORECAST_OVERHEAD + FORECAST_EVALUATIONS * evaluation_cost)
