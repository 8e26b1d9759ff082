"""The record of which methods a solve ran, and why."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

type Transform = Literal["none", "log"]
type ModelKind = Literal[
    "none", "least_squares", "network", "start_network", "per_step_networks", "deep_bsde"
]
type EstimatorKind = Literal[
    "model_free", "residual", "region_residual", "multilevel_picard", "particles", "refits"
]
type Topic = Literal[
    "dtype",
    "time_grid",
    "horizon",
    "policy",
    "fixed_point",
    "transform",
    "estimator",
    "sampling",
    "model",
    "branches",
    "refinement",
    "switching",
    "error_bound",
    "termination",
]


@dataclass(frozen=True)
class Decision:
    """One `choice` of a solve about `topic`, and its `reason`. Both are text for display."""

    topic: Topic
    choice: str
    reason: str

    def __str__(self) -> str:
        return f"{self.topic}: {self.choice} ({self.reason})"


@dataclass(frozen=True)
class SolveStats:
    """The methods that gave a solution's answer, their size, and the decisions that led to them.

    Attributes:
        model: The approximation of u that the solve fitted; "none" if it needed none.
        estimator: The Monte Carlo estimator of the answer and its error.
        steps: The time steps of the estimator's main grid.
        paths: The paths in the final estimate, without those of pilots, fits and earlier attempts.
        transform: "log" if the equation for log u was solved.
        dtype: The floating-point type of the solve.
        work: The counted work of the whole solve, in seconds on two reference CPU cores.
        decisions: Every decision, in order, including those of attempts that were discarded.
    """

    model: ModelKind
    estimator: EstimatorKind
    steps: int
    paths: int
    transform: Transform = "none"
    dtype: str = "float32"
    work: float = 0.0
    decisions: tuple[Decision, ...] = ()

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Invert `dataclasses.asdict`, ignoring the keys that a later release adds."""
        decisions = tuple(Decision(**select_fields(Decision, each)) for each in values["decisions"])
        return cls(**select_fields(cls, values | {"decisions": decisions}))

    def describe_method(self) -> str:
        """Return the estimator, model, transform and size in one line."""
        transform = f", {self.transform} transform" * (self.transform != "none")
        model = "no" if self.model == "none" else self.model
        return (
            f"{self.estimator} estimator, {model} model{transform}; "
            f"steps {self.steps:,}, paths {self.paths:,}, {self.dtype}"
        )

    def __str__(self) -> str:
        return "\n".join(
            [f"{self.describe_method()}, work {self.work:.3g}", *map(str, self.decisions)]
        )


def select_fields(dataclass_type: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Return the items of `values` whose keys are fields of `dataclass_type`."""
    return {each.name: values[each.name] for each in fields(dataclass_type) if each.name in values}
