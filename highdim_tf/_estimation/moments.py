"""Minimum-variance estimates from the Gram matrices of pathwise residual sums."""

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._estimation.error_model import Measurement
from highdim_tf._estimation.residual import (
    COLUMN_COUNT,
    CONTROL_VARIATES,
    DEFECT,
    DRAW_BIAS,
    WEIGHT,
)
from highdim_tf._estimation.richardson import Richardson

# The kind of a batch that simulates all levels on common noise. Other kinds are level indices.
JOINT = -1
# Two batches' variances of one level differ by more than this factor only through rare events.
EXCESS_VARIANCE_RATIO = 1.5
# A ridge penalty on control variate coefficients, which should be about 1, as a fraction of the
# variance. A huge coefficient would cancel the few paths with a rare event, and bias the mean.
COEFFICIENT_PENALTY = 1e-3


class Moments:
    """Combines joint batches, which compare levels, with cheaper batches of single levels.

    If control variates gain little from short steps, most paths can use the coarsest level: its
    mean over the joint paths minus its mean over its own paths is one more control variate.
    """

    def __init__(self, richardson: Richardson) -> None:
        self.level_count = len(richardson.levels)
        self.sums: dict[int, Array] = {}
        # The Gram matrices of individual paths, which make random and Sobol batches comparable.
        self.raw_sums: dict[int, Array] = {}
        self.rare_variance = self.pooled_variance = 0.0
        # Each level's variance per path, with optimal control variates.
        self.min_variances: dict[int, float] = {}
        level_costs = [level.cost for level in richardson.levels]
        self.costs = dict(enumerate(level_costs)) | {
            JOINT: level_costs[0] if richardson.shares_steps else sum(level_costs)
        }

    def add(self, kind: int, moments: Array, effective: Array | None = None) -> None:
        """Add a batch's Gram matrix. On Sobol points, `effective` replaces the accumulated one."""
        self.raw_sums[kind] = self.raw_sums.get(kind, 0) + moments
        self.set_sums(kind, self.raw_sums[kind] if effective is None else effective)

    def set_sums(self, kind: int, sums: Array) -> None:
        """Replace the accumulated Gram matrix of `kind`."""
        self.sums[kind] = sums
        self.min_variances.clear()
        self.rare_variance, self.pooled_variance = self._estimate_rare_variances()

    @property
    def counts(self) -> dict[int, float]:
        return {kind: float(sums[0, 0]) for kind, sums in self.sums.items()}

    @property
    def cost(self) -> float:
        return sum(self.costs[kind] * count for kind, count in self.counts.items())

    def get_mean(self, level: int, column: int) -> float:
        return float(_compute_means(self.sums[JOINT])[COLUMN_COUNT * level + column])

    def estimate(self, levels: Array) -> Measurement:
        """Estimate the combination of the levels' defects with the weights `levels`."""
        weights, variance = self._compute_weights(levels, self.counts)
        means = np.concatenate([_compute_means(sums) for sums in self.sums.values()])
        return Measurement(float(weights @ means), float(np.sqrt(np.maximum(variance, 0))))

    def compute_effective_size(self, levels: Array) -> float:
        """Return the reciprocal of the largest weight of one path in `estimate(levels)`."""
        defects = self._compute_weights(levels, self.counts)[0][DEFECT::COLUMN_COUNT]
        batch_weights = np.r_[defects[: self.level_count].sum(), defects[self.level_count :]]
        return float(1 / np.max(np.abs(batch_weights) / list(self.counts.values())))

    def predict_variance(self, levels: Array, costs: dict[int, float]) -> float:
        """Return the variance of `estimate(levels)` after spending `costs`, by kind of batch."""
        counts = self.counts
        for kind, cost in costs.items():
            counts[kind] = counts.get(kind, 0) + cost / self.costs[kind]
        return self._compute_weights(levels, counts)[1]

    def _compute_weights(self, levels: Array, counts: dict[int, float]) -> tuple[Array, float]:
        """Return the weights on the joint columns and each single level's, and the variance."""
        joint, singles = compute_covariance(self.sums[JOINT]), [k for k in counts if k != JOINT]
        block_count, excess = self.level_count + len(singles), self.rare_variance
        pooled = self.pooled_variance
        covariance = np.zeros((COLUMN_COUNT * block_count,) * 2)
        covariance[: len(joint), : len(joint)] = joint / counts[JOINT]
        for block_index, level in enumerate(singles, self.level_count):
            block, level_columns = _get_level_columns(block_index), _get_level_columns(level)
            block_cov = (
                compute_covariance(self.sums[level])
                if level in self.sums
                else joint[level_columns, level_columns]
            )
            covariance[block, block] = block_cov / counts[level]
            if pooled:
                if level not in self.min_variances:
                    self.min_variances[level] = _compute_min_variance(block_cov)
                defect = COLUMN_COUNT * block_index + DEFECT
                covariance[defect, defect] += (
                    max(pooled - self.min_variances[level], 0) / counts[level]
                )
        common = np.tile(np.eye(COLUMN_COUNT)[DEFECT], self.level_count)
        covariance[: len(joint), : len(joint)] += excess * np.outer(common, common) / counts[JOINT]
        differences = np.eye(block_count)[singles] - np.eye(block_count)[self.level_count :]
        weights = compute_best_weights(covariance, np.pad(levels, (0, len(singles))), differences)
        return weights, float(weights @ covariance @ weights)

    def _estimate_rare_variances(self) -> tuple[float, float]:
        """Return the variance of events that only some batches sampled: worst level, and pooled.

        It is added to the other batches, which would otherwise gain weight by missing the events.
        """
        sums = self.sums | self.raw_sums
        counts, joint, excess, joint_excess = self.counts, compute_covariance(sums[JOINT]), {}, 0.0
        for level in counts.keys() - {JOINT}:
            columns = _get_level_columns(level)
            single_var, joint_var = map(
                _compute_min_variance, (compute_covariance(sums[level]), joint[columns, columns])
            )
            excess[level] = max(single_var - EXCESS_VARIANCE_RATIO * joint_var, 0)
            joint_excess = max(joint_excess, joint_var - EXCESS_VARIANCE_RATIO * single_var)
        total = joint_excess * counts[JOINT] + sum(
            counts[level] * excess[level] for level in excess
        )
        return max(excess.values(), default=0), total / sum(counts.values())


def _get_level_columns(level: int) -> slice:
    return slice(COLUMN_COUNT * level, COLUMN_COUNT * (level + 1))


def _compute_min_variance(covariance: Array) -> float:
    weights = compute_best_weights(covariance, np.ones(1))
    return float(weights @ covariance @ weights)


def _compute_means(moments: Array) -> Array:
    return np.asarray(moments[0, 1:] / moments[0, 0])


def compute_covariance(moments: Array) -> Array:
    """Return the covariance matrix from a Gram matrix whose first column is the constant 1."""
    means = _compute_means(moments)
    return np.asarray(moments[1:, 1:] / moments[0, 0] - np.outer(means, means))


def compute_best_weights(covariance: Array, levels: Array, gaps: Array | None = None) -> Array:
    """Return column weights: the defects combined by `levels`, with optimal control variates.

    Each row of `gaps` combines the levels' defects into a further control variate of mean zero.
    """
    column, identity = np.eye(COLUMN_COUNT), np.eye(len(levels))
    defect = column[DEFECT] - column[DRAW_BIAS]
    weights = np.kron(levels, defect)
    if not np.isfinite(covariance).all():
        return weights
    variates = np.kron(identity, column[CONTROL_VARIATES])
    if gaps is not None:
        variates = np.r_[variates, np.kron(gaps, defect)]
    variances = np.diag(variates @ covariance @ variates.T)
    # Rounding can leave a variate with a negative variance, or a correlation far beyond 1.
    variates, variances = variates[variances > 1e-300], variances[variances > 1e-300]
    # The importance weight is dimensionless, so its coefficient has no natural scale.
    has_unit = ~variates[:, WEIGHT::COLUMN_COUNT].any(1)
    variate_cov, target_cov = variates @ covariance @ variates.T, variates @ covariance @ weights
    best = weights
    for _ in range(2):
        penalty = COEFFICIENT_PENALTY * max(best @ covariance @ best, 0) * has_unit
        ridge = 1e-9 + penalty / np.maximum(variances, 1e-9 * penalty)
        best = weights - solve_ridge_coefficients(variate_cov, target_cov, ridge) @ variates
    return np.asarray(best)


def solve_ridge_coefficients(
    covariance: Array, cross_covariance: Array, ridge: Array | float
) -> Array:
    """Solve a ridge regression from covariances. `ridge` is added to the correlation matrix."""
    scales = compute_inverse_roots(np.diag(covariance))
    correlation = (scales * covariance * scales[:, None]).clip(-1, 1) + ridge * np.eye(len(scales))
    return np.asarray(scales * np.linalg.solve(correlation, scales * cross_covariance))


def compute_inverse_roots(variances: Array) -> Array:
    return np.asarray(np.where(variances > 0, variances, np.inf) ** -0.5)


def compute_level_weights(moments: Array, level: int) -> Array:
    """Return the optimal weights on the columns of `level`, from the Gram matrix of all levels."""
    columns = _get_level_columns(level)
    return compute_best_weights(compute_covariance(moments)[columns, columns], np.ones(1))
