"""Fit one equation several times, on independent paths and units, to average the Hessian."""

from dataclasses import replace

from highdim_tf._fitting.sweep import NotPositiveError
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.controller import Candidate, select_candidate
from highdim_tf._solvers.deep_splitting import DeepSplitting
from highdim_tf._solvers.discretisation import Discretisation, make_time_grid

# Halvings that make the time-step bias negligible for a policy. A steady state has enough steps.
HALVINGS = 1
# Unneeded units add oscillations. So a model with this few is tried too, and is kept unless the
# variance of its targets is larger by this factor.
SMALL_UNIT_COUNT, SMALL_MODEL_MARGIN = 8, 1.1


class SmallDiscretisation(Discretisation):
    """A discretisation with only `SMALL_UNIT_COUNT` units."""

    @property
    def units(self) -> int:
        return SMALL_UNIT_COUNT


def fit_ensemble(job: Job, size: int, count: int, label: str) -> list[ValueFunction]:
    """Return `count` independent least-squares fits of `size`."""
    equation = job.engine.equation
    nodes = make_time_grid(equation, None, 0 if equation.is_stationary else HALVINGS)

    def fit_models(kind: Discretisation, indices: range) -> list[ValueFunction]:
        labels = (f"{label}-fit{kind.units}-{kind.log_link}-{index}" for index in indices)
        try:
            return [DeepSplitting().fit(job, nodes, kind, None, each) for each in labels]
        except NotPositiveError:
            return fit_models(replace(kind, log_link=False), indices)

    kind = Discretisation(size=size)
    first = fit_models(kind, range(1))
    if not first[0].diagnostics.kinked:
        small_kind: Discretisation = SmallDiscretisation(size=size)
        small = fit_models(small_kind, range(1))
        kind, first = select_candidate(
            job,
            "model",
            "weighted variance of the targets",
            Candidate(
                (kind, first), "all units", SMALL_MODEL_MARGIN * first[0].diagnostics.scatter
            ),
            Candidate((small_kind, small), "few units", small[0].diagnostics.scatter),
        )
    return first + fit_models(kind, range(1, count))
