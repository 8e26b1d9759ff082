"""The record of one equation and its reference value."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

import highdim_tf as hd
from benchmarks.suite.classical import Array

# How well a classical solver's grids must agree: on the answer, and on many points at once.
ANSWER_RTOL, SURFACE_RTOL = 2e-6, 2e-5
# The finite-difference step for such an answer, relative to a coordinate's magnitude.
DIFFERENCE_STEP = 1e-5


class Truth(Protocol):
    def __call__(self, x: Array, age: float = 1.0) -> tuple[Array, Array]:
        """u and its gradient at points `[n, dim]`, at a distance `age` in time from g."""


class Answer(Protocol):
    def __call__(self, x: Array, age: float, on: float, rtol: float) -> Array:
        """u alone, to `rtol`, with f and the integral times `on`, which is 1 or 0."""


@dataclass(frozen=True)
class Case:
    """A point solve and its answer. Nothing is computed until it is called.

    Attributes:
        name: Unique within the suite.
        problem: Builds the equation.
        truth: The answer, found without the library.
        without_f: The answer with f and the integral dropped, which shows how much they matter.
        tags: The difficulties that the case stands for.
        component: For a system, the one whose answer `truth` is.
        surface: The solution everywhere, if that is known too.
    """

    name: str
    problem: Callable[[], hd.PIDEProblem | hd.PIDESystem]
    truth: Callable[[], float]
    without_f: Callable[[], float] | None = None
    tags: tuple[str, ...] = ()
    component: str = ""
    surface: Truth | None = None

    @property
    def description(self) -> str:
        effect = (
            [f"f moves it {abs(self.without_f() / self.truth() - 1):.0%}"] if self.without_f else []
        )
        return f"{self.name} ({', '.join([*self.tags, *effect])})"

    @classmethod
    def from_answer(
        cls,
        name: str,
        problem: Callable[[], hd.PIDEProblem],
        answer: Answer,
        *tags: str,
    ) -> Case:
        @cache
        def at_x0(on: float) -> float:
            stated = problem()
            return float(
                answer(np.array([stated.x0], float), np.ptp(stated.tspan), on, ANSWER_RTOL)[0]
            )

        def surface(x: Array, age: float = 1.0) -> tuple[Array, Array]:
            count, dim = x.shape
            steps = DIFFERENCE_STEP * np.maximum(np.abs(x), 1)
            moves = np.r_[np.zeros((1, dim)), np.eye(dim), -np.eye(dim)][:, None] * steps
            u = answer((x + moves).reshape(-1, dim), age, 1.0, SURFACE_RTOL).reshape(-1, count)
            return u[0], (u[1 : dim + 1] - u[dim + 1 :]).T / (2 * steps)

        return cls(name, problem, lambda: at_x0(1.0), lambda: at_x0(0.0), tags, surface=surface)
