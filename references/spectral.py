"""Spectral solvers for equations that symmetry reduces to few unknowns. All return u(t, 0)."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.special import eval_legendre, factorial, roots_jacobi

Array = NDArray[np.float64]
Map = Callable[[Array], Array]
Reaction = Callable[[Array, Array], Array]  # (u, quadrature weights or kernel matrix) -> f

NU = 0.1**2 / 2


def derivative(x: Array) -> Array:
    """Differentiation matrix of the polynomial interpolant on the nodes x."""
    gap = x[:, None] - x + np.eye(x.size)
    scale = gap.prod(axis=1)
    matrix = scale[:, None] / scale / gap
    return matrix - np.diag(matrix.sum(axis=1))


def radial_grid(d: int, n: int, s_max: float) -> tuple[Array, Array]:
    """Chebyshev nodes in log(1 + s/5), s = |x|^2, and the Laplacian 4 s u_ss + 2 d u_s."""
    z = -np.cos(np.linspace(0, np.pi, n))
    half = math.log1p(s_max / 5) / 2
    s = 5 * np.expm1(half * (z + 1))
    ds = derivative(z) / (half * (s + 5))[:, None]
    laplacian = 4 * s[:, None] * (ds @ ds) + 2 * d * ds
    laplacian[-1] = 0  # the far end follows the reaction alone
    return s, laplacian


def stiff(rhs: Map, u0: Array, times: Sequence[float]) -> Array:
    """First component of u' = rhs(u) at the given times; rhs acts on columns."""
    options = {"rtol": 1e-11, "atol": 1e-13, "vectorized": True}
    run = solve_ivp(lambda _, u: rhs(u), (0, times[-1]), u0, "Radau", times, **options)
    assert run.success, run.message
    return run.y[0]


def radial_nonlocal(f: Reaction, d: int, n: int, times: Sequence[float]) -> Array:
    """du/dt = NU Laplace u + f(u, kernel), from exp(-|x|^2 / 4).

    Convolution with exp(-|x|^2 / 0.01) is (0.01 pi)^(d/2) times the heat flow over a time 0.0025.
    """
    s, laplacian = radial_grid(d, n, 100)
    kernel = (0.01 * np.pi) ** (d / 2) * expm(0.0025 * laplacian)
    return stiff(lambda u: NU * laplacian @ u + f(u, kernel), np.exp(-s / 4), times)


def radial_local(f: Map, d: int, n: int, times: Sequence[float]) -> Array:
    """du/dt = Laplace u + f(u), from 1 / (2 + 0.4 |x|^2)."""
    s, laplacian = radial_grid(d, n, 1e4 * d)
    return stiff(lambda u: laplacian @ u + f(u), 1 / (2 + 0.4 * s), times)


def neumann_cube(f: Reaction, d: int, n: int, times: Sequence[float]) -> Array:
    """du/dt = NU Laplace u + f(u, weights) in [-1/2, 1/2]^d, from exp(-|x|^2 / 4).

    The grid is a full Gauss-Lobatto tensor grid with 2n - 1 nodes per axis, stored up to symmetry.
    u is even in each coordinate and invariant under permutations, so a grid point is known by
    how many coordinates sit on each of the n nodes in [0, 1/2]: C(n+d-1, d) unknowns in all.
    """
    z = np.r_[-1, roots_jacobi(2 * n - 3, 1, 1)[0], 1]
    w = eval_legendre(2 * n - 2, z) ** -2.0
    w /= w.sum()
    dx = 2 * derivative(z)
    unfold = np.eye(n)[abs(np.arange(1 - n, n))]
    x, mass = z[n - 1 :] / 2, w @ unfold
    dxx = -((dx @ unfold).T * w) @ (dx @ unfold) / mass[:, None]  # weak form: Neumann is natural

    def counts(size: int) -> NDArray[np.int64]:
        points = np.array(list(combinations_with_replacement(range(n), size)), dtype=int)
        return np.stack([(points == j).sum(axis=1) for j in range(n)], axis=1)

    digit = (d + 1) ** np.arange(n)
    full, rest = counts(d), counts(d - 1)
    full = full[np.argsort(full @ digit)]  # the origin comes first
    lines = np.searchsorted(full @ digit, (rest @ digit)[:, None] + digit)
    weights = factorial(d) * (mass**full / factorial(full)).prod(axis=1)
    repeats = NU * (rest + 1)

    def rhs(_: float, u: Array) -> Array:
        return np.bincount(lines.ravel(), (repeats * (u[lines] @ dxx.T)).ravel()) + f(u, weights)

    u0 = np.exp(-full @ x**2 / 4)
    stable = 6 / (NU * d * abs(np.linalg.eigvals(dxx)).max())
    options = {"rtol": 1e-11, "atol": 1e-12, "max_step": stable}
    return solve_ivp(rhs, (0, times[-1]), u0, "DOP853", times, **options).y[0]
