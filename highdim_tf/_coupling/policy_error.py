"""Bound the effect of the policy's error on the moments of the population."""

from dataclasses import replace

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._coupling.assessment import CHANGE_FRACTION, CONFIDENCE_FACTOR, Assessment
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._coupling.equilibrium import Equilibrium, find_equilibrium
from highdim_tf._coupling.population import MOMENTS
from highdim_tf._coupling.simulation import (
    MAX_ELEMENTS,
    POPULATION_COUNT,
    Approximation,
    Noise,
    Simulation,
)
from highdim_tf._density.snapshot import COVARIANCE_RTOL_FACTOR
from highdim_tf._runtime.job import Job

# The effect is measured at this many times.
TIME_COUNT = 9
# The policy's fraction of the population's tolerance.
POLICY_FRACTION = 0.4
# A larger equilibrium and its measurement take about this multiple of a measurement's work.
EQUILIBRIUM_WORK_FACTOR = 2


def refine_policy(
    job: Job, assessment: Assessment, source: Approximation
) -> tuple[Approximation, Arrays]:
    """Return the policy, and its errors in `MOMENTS` at the times `t`.

    The equilibrium is found again with more particles if that can meet the moments' tolerance.
    """
    equation, noise = job.engine.equation, assessment.noise
    assert isinstance(equation, CoupledEquation)
    coarse, fine = assessment.coarse, assessment.fine
    errors, ratio = _measure_errors(job, noise, coarse, fine, source)
    growth = 2 ** np.ceil(2 * np.log2(max(ratio / POLICY_FRACTION, 1)))
    is_affordable = EQUILIBRIUM_WORK_FACTOR * growth * job.engine.work < job.work_left
    if growth > 1 and is_affordable and growth * noise.element_count <= MAX_ELEMENTS:
        count, rng = int(growth) * noise.starts.shape[1], job.create_rng("policy")
        noise = Noise.draw(equation, noise.nodes, count, noise.partner_count, rng)
        rtol = POLICY_FRACTION**2 * job.rtol
        coarse = find_equilibrium(job, noise.coarsen(), coarse.approximation.pool(), rtol)
        fine = find_equilibrium(job, noise, fine.approximation.pool(), rtol)
        errors = _measure_errors(job, noise, coarse, fine, source)[0]
    return fine.approximation, errors


def _measure_errors(
    job: Job, noise: Noise, coarse: Equilibrium, fine: Equilibrium, source: Approximation
) -> tuple[Arrays, float]:
    """Return the errors, and the largest ratio of a final sampling error to its tolerance."""
    equation, nodes = job.engine.equation, noise.nodes
    assert isinstance(equation, CoupledEquation)
    indices = np.linspace(0, len(nodes) - 1, TIME_COUNT).astype(int)

    def compute_moments(approximation: Approximation) -> list[Array]:
        """Return each of `MOMENTS`, `[time, population, ...]`, always with the same noise."""
        (paths,) = Simulation(job.engine, noise, approximation.resample(noise)).run()
        x = np.array([paths.records["state"][k][..., : equation.dim] for k in indices], float)
        weights = np.array(paths.records["weight"], float)[indices]
        mass = weights.sum(2, keepdims=True)
        mean = np.vecmat(weights / mass, x)
        x -= mean[:, :, None]
        return [np.log(mass[..., 0]), mean, (x * (weights / mass)[..., None]).mT @ x]

    def compute_changes(approximation: Approximation) -> list[Array]:
        moments = compute_moments(approximation.pool())
        return [np.abs((a - b).mean(1)) for a, b in zip(moments, pooled, strict=True)]

    policy, errors = fine.approximation, {"t": equation.tspan[0] + nodes[indices]}
    if not equation.problem.control:
        return errors | dict.fromkeys(MOMENTS, np.zeros(TIME_COUNT)), 0.0
    pooled = compute_moments(policy.pool())
    uncorrected = replace(policy, coefficients=0 * policy.coefficients)
    others = coarse.approximation, fine.extrapolated, source, uncorrected
    time_step, residual, *omissions = map(compute_changes, others)
    covariance, ratios = pooled[2][-1].mean(0), []
    scales = 1, np.sqrt(np.trace(covariance)), COVARIANCE_RTOL_FACTOR * np.linalg.norm(covariance)
    for k, moment in enumerate(compute_moments(policy)):
        sampling = CONFIDENCE_FACTOR * (moment - pooled[k]).std(1, ddof=1) / POPULATION_COUNT**0.5
        ratios.append(np.linalg.norm(sampling[-1]) / job.get_tolerance(scales[k]))
        # If either the model or its correction hardly matters, so does what both of them miss.
        omission = min((each[k] for each in omissions), key=lambda a: float(np.linalg.norm(a)))
        bias = time_step[k] / (2**equation.weak_order - 1) + residual[k]
        errors[MOMENTS[k]] = sampling + bias + CHANGE_FRACTION * omission
    return errors, float(np.nan_to_num(ratios, posinf=0).max())
