"""A quadratic in x at each node, which corrects an approximation of u where a population goes.

Regressing the pathwise residual on it is a Newton step for u within that space. Its coefficients
are the constant, the gradient and the Hessian (or its diagonal) in standardised coordinates.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor

# Up to these dimensions the Hessian is full, and diagonal. Beyond, its diagonal is constant.
MAX_FULL_HESSIAN_DIM, MAX_DIAGONAL_HESSIAN_DIM = 12, 24
# The ridge on the features' correlations. It shortens an update, and does not move the fixed point.
RIDGE = 1e-4
# A coordinate counts as constant if its standard deviation is below this, in standardised units.
MIN_DEVIATION = 1e-4


@dataclass(frozen=True)
class QuadraticBasis:
    """Polynomials of degree 2 in (x - `centre`) / `scale`.

    Unless it `has_gradient`, a fit is stationary at the population's mean, and needs few particles.
    """

    centre: Array
    scale: Array
    has_gradient: bool = True

    @property
    def dim(self) -> int:
        return int(self.centre.shape[0])

    @property
    def is_full(self) -> bool:
        return self.dim <= MAX_FULL_HESSIAN_DIM

    @property
    def coefficient_count(self) -> int:
        return 1 + self.dim + self.dim ** (1 + self.is_full)

    @property
    def feature_count(self) -> int:
        if self.dim > MAX_DIAGONAL_HESSIAN_DIM:
            return self.dim * self.has_gradient + 1
        return self.dim + (self.dim * (self.dim + 1) // 2 if self.is_full else self.dim)

    def evaluate(self, coefficients: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value and gradient at `x`, `[..., population, particle, d]`, as graph code.

        `coefficients` has one row per population.
        """
        dim, z = self.dim, (x - self.centre) / self.scale
        linear, hessian = coefficients[:, None, 1 : 1 + dim], coefficients[:, 1 + dim :]
        product = z @ tf.reshape(hessian, [-1, dim, dim]) if self.is_full else z * hessian[:, None]
        value = coefficients[:, :1] + tf.reduce_sum((linear + product / 2) * z, -1)
        return value, (linear + product) / self.scale

    def compute_gradient(self, coefficients: Array, x: Array) -> Array:
        """Return the gradient of `evaluate` on the host."""
        dim, z, coefficients = (
            self.dim,
            (x - self.centre) / self.scale,
            coefficients.astype(x.dtype),
        )
        linear, hessian = coefficients[:, None, 1 : 1 + dim], coefficients[:, 1 + dim :]
        product = z @ hessian.reshape(-1, dim, dim) if self.is_full else z * hessian[:, None]
        return np.asarray((linear + product) / self.scale)

    def fit(self, x: Array, targets: Array, weights: Array) -> Array:
        """Return each population's weighted least-squares coefficients for `targets` at `x`."""
        dim, z = self.dim, (x - self.centre) / self.scale
        weights = (weights / weights.sum(1, keepdims=True)).astype(z.dtype)[:, None]
        # Centring on each population keeps the features well conditioned wherever it has moved.
        mean = weights @ z
        z = z - mean
        z = (z * (weights @ z**2 > MIN_DEVIATION**2)).swapaxes(1, 2).copy()
        rows, columns = np.triu_indices(dim) if self.is_full else np.diag_indices(dim)
        products = z[:, rows] * z[:, columns]
        if dim > MAX_DIAGONAL_HESSIAN_DIM:
            products = products.sum(1, keepdims=True)
        features = np.concatenate([z, products] if self.has_gradient else [products], 1)
        feature_means = features @ weights.swapaxes(1, 2)
        features -= feature_means
        features *= np.sqrt(weights)
        target_mean = weights @ targets[..., None]
        centred = np.sqrt(weights).swapaxes(1, 2) * (targets[..., None] - target_mean)
        gram = (features @ features.swapaxes(1, 2)).astype(np.float64)
        diagonal = np.einsum("pii->pi", gram)
        diagonal += RIDGE * diagonal + (diagonal == 0)
        solution = np.linalg.solve(gram, features @ centred.astype(z.dtype))
        constant = (target_mean - feature_means.swapaxes(1, 2) @ solution)[:, 0]
        solution = np.pad(solution, [(0, 0), (0 if self.has_gradient else dim, 0), (0, 0)])
        linear, products, mean = solution[:, :dim, 0], solution[:, dim:, 0], mean[:, 0]
        if self.is_full:
            hessian = np.zeros((len(z), dim, dim))
            hessian[:, rows, columns] = products
            hessian += hessian.swapaxes(1, 2)
            shift = np.matvec(hessian, mean)
        else:
            hessian = 2 * np.broadcast_to(products, linear.shape)
            shift = hessian * mean
        constant += ((shift / 2 - linear) * mean).sum(1, keepdims=True)
        return np.concatenate([constant, linear - shift, hessian.reshape(len(z), -1)], 1)
