"""Nonlinear and non-local parabolic PDEs in high dimension, with error bars."""

from highdim_tf import problems
from highdim_tf._core.accuracy import ErrorParts, Estimate
from highdim_tf._core.errors import ConvergenceWarning, CoverageWarning, DivergenceError
from highdim_tf._core.stats import Decision, SolveStats
from highdim_tf._density.solution import DensitySolution
from highdim_tf._estimate import estimate
from highdim_tf._layer import PIDELayer
from highdim_tf._load import load
from highdim_tf._problem.boundaries import Ball, Box, Dirichlet, Domain, Robin
from highdim_tf._problem.control import Control
from highdim_tf._problem.density import DensityProblem, Interaction, Observations
from highdim_tf._problem.events import Event
from highdim_tf._problem.integrals import Expectation, Integral
from highdim_tf._problem.mean_field import MeanField
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.processes import GeometricBrownianMotion, Jumps, OrnsteinUhlenbeck
from highdim_tf._problem.samplers import NormalSampling, UniformSampling
from highdim_tf._problem.system import PIDESystem
from highdim_tf._simulate import Simulation, simulate
from highdim_tf._solution.solution import PIDESolution
from highdim_tf._solution.system import SystemSolution
from highdim_tf._solve import solve
from highdim_tf._solvers.deep_bsde import DeepBSDE
from highdim_tf._solvers.deep_splitting import DeepSplitting
from highdim_tf._solvers.picard import MultilevelPicard

__version__ = "0.14.0"

__all__ = [
    "Ball",
    "Box",
    "Control",
    "ConvergenceWarning",
    "CoverageWarning",
    "Decision",
    "DeepBSDE",
    "DeepSplitting",
    "DensityProblem",
    "DensitySolution",
    "Dirichlet",
    "DivergenceError",
    "Domain",
    "ErrorParts",
    "Estimate",
    "Event",
    "Expectation",
    "GeometricBrownianMotion",
    "Integral",
    "Interaction",
    "Jumps",
    "MeanField",
    "MultilevelPicard",
    "NormalSampling",
    "Observations",
    "OrnsteinUhlenbeck",
    "PIDELayer",
    "PIDEProblem",
    "PIDESolution",
    "PIDESystem",
    "Robin",
    "Simulation",
    "SolveStats",
    "SystemSolution",
    "UniformSampling",
    "estimate",
    "load",
    "problems",
    "simulate",
    "solve",
]
