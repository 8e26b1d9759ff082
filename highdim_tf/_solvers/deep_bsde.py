"""The deep BSDE method of Han, Jentzen and E (2018)."""

from dataclasses import KW_ONLY, dataclass

from highdim_tf._core import checks
from highdim_tf._core.stats import ModelKind
from highdim_tf._core.types import Array
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.initial_model import initialise_model
from highdim_tf._fitting.paths import TrainingPaths
from highdim_tf._fitting.shooting import Shooting
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.adaptive_solver import AdaptiveSolver
from highdim_tf._solvers.discretisation import Discretisation


@dataclass(frozen=True, eq=False, repr=False)
class DeepBSDE(AdaptiveSolver):
    """Learns u's start value and its gradient so that u, carried forward along paths, hits g.

    It handles f of `t, x, u, grad_u`, and no integrals, jumps, obstacle or Neumann box.

    Args:
        maxiters: The most Gauss-Newton iterations on the terminal loss in one fit.
    """

    _: KW_ONLY
    maxiters: int = 8

    def __post_init__(self) -> None:
        self._set("maxiters", checks.check_integer("maxiters", self.maxiters))

    def check(self, equation: Equation, dt: float | None) -> None:
        self._reject_unsupported(
            {
                "an integral": equation.source.terms,
                "jumps": equation.jump_process,
                "an obstacle": equation.obstacle,
                "dirichlet": equation.dirichlet,
                "events": equation.events,
                "an infinite tspan": equation.is_stationary,
                "neumann": equation.box,
            }
        )
        super().check(equation, dt)

    def get_model_kind(self, model: ValueFunction) -> ModelKind:
        return "deep_bsde"

    def count_paths(self, equation: Equation, steps: int, size: int) -> int:
        return super().count_paths(equation, steps, size + 1)

    def fit(
        self,
        job: Job,
        nodes: Array,
        discretisation: Discretisation,
        previous: ValueFunction | None,
        label: str,
    ) -> ValueFunction:
        pilot = self._run_pilot(job, nodes, discretisation, previous, label)
        engine, path_count, rng = job.engine, pilot.count, pilot.rng
        model = initialise_model(pilot, discretisation.units)
        guide = previous or discretisation.trajectories
        paths = TrainingPaths(engine, model, path_count, rng, guide, None, keeps_controls=True)
        result = job.run_checkpointed(label, Shooting(job, model, paths).train, self.maxiters)
        model.body.assign(heads=result["heads"])
        model.diagnostics.losses = [result["losses"]] * (len(nodes) - 1)
        model.diagnostics.ranges = result["ranges"]
        for n in reversed(range(len(nodes) - 1)):
            job.monitor.report_step(model, n, result["losses"])
        return model
