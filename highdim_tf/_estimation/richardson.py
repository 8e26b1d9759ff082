"""The three step sizes of a Richardson extrapolation, with its order and weights."""

from dataclasses import dataclass, replace

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._equation.equation import SUBSTEPS, Equation
from highdim_tf._equation.grid import get_later_breakpoints, subdivide_grid
from highdim_tf._estimation.exercise_levels import (
    STRIDES,
    compute_boundary_shift,
    compute_exercise_losses,
)
from highdim_tf._estimation.residual import Level

# The model's gradient cancels the first-order bias of an exit, unless jumps cross the boundary.
DIRICHLET_ORDER = 1.5
# The order of stopping at the nodes where the obstacle has a concave kink or a jump.
KINK_ORDER = 0.5
# The bias of an extrapolation is at least this multiple of its last change.
MIN_CHANGE_FACTOR = 0.5
# Two levels whose biases differ by less than this factor would give a noisy extrapolation.
MIN_BIAS_RATIO = 1.4
# The fraction of the correction that extrapolation is assumed to leave. American stopping has a
# further term of order 3/2, so it leaves the second fraction over sqrt(step count).
RESIDUAL_BIAS, RESIDUAL_BIAS_AMERICAN = 0.03, 0.4
# The safety factor on the sum of all further changes. For American stopping, the term of order 3/2
# is most of the last change, and is already counted.
MARGIN, MARGIN_AMERICAN = 1.3, 0.6
# Without substeps, errors of several low orders can cancel. On n steps they may then hide a
# fraction `MIXED_CANCELLATION_STEPS` / n of the correction, up to all of it.
MIXED_CANCELLATION_STEPS = 32
# Exits and F give errors of orders 1.5 and 2, which can have opposite signs. On n steps the bias
# of the extrapolation may then be `EXIT_CANCELLATION_STEPS` / n times its last change.
EXIT_CANCELLATION_STEPS = 16


@dataclass(frozen=True)
class Richardson:
    """Levels from fine to coarse. `main` indexes the one on which the model was trained."""

    levels: tuple[Level, ...]
    main: int
    extrapolates: bool
    # The biases of the first three levels, up to a common factor.
    biases: tuple[float, ...] = ()
    # The fraction of a function of t that even the finest level skips.
    unresolved: float = 0.0
    margin: float = MARGIN
    # The limits on the bias of the extrapolation, as multiples of its last change.
    min_bias_factor: float = MIN_CHANGE_FACTOR
    max_bias_factor: float = 3
    residual_bias: float = RESIDUAL_BIAS
    # The fraction of the correction that errors of mixed orders may hide.
    mixed_order_bias: float = 0.0
    # Whether shorter steps alone, with the same model, would cut the bias.
    may_refine: bool = True
    # Whether one simulation gives all levels; see `exercise_levels`.
    shares_steps: bool = False
    # The step for which the model's exercise rule is optimal, in units of the finest.
    model_stride: float = 1

    @classmethod
    def from_nodes(
        cls,
        equation: Equation,
        nodes: Array,
        order: int,
        fixed: bool,
        is_short: bool = False,
        model_step: float = 1,
    ) -> Richardson:
        """Return levels that refine `nodes` twice if `fixed`, and otherwise coarsen them twice.

        `is_short` states that the steps are as short as an adaptive grid's. The model was trained
        on steps of `model_step` times those of `nodes`.
        """
        if equation.is_linear and equation.has_exact_paths:
            return cls((Level(nodes, 1, order),), 0, False)
        bias_order: float = 1 if order == 1 or equation.is_first_order else 2
        if equation.box and not equation.needs_substeps:
            bias_order = min(bias_order, equation.diffusion.neumann_order)
        if equation.dirichlet:
            bias_order = min(bias_order, 1 if equation.jump_process else DIRICHLET_ORDER)
        # Substeps shrink with the square of the step, so their error falls like the rest.
        finest = SUBSTEPS * (int(np.clip(len(nodes) // 2, 1, 8)) if fixed and not is_short else 1)
        nodes = subdivide_grid(nodes, 4) if fixed else nodes
        levels = (
            Level(nodes[::k], finest // k if equation.needs_substeps else 1, order)
            for k in STRIDES.tolist()
        )
        result = cls(tuple(levels), 2 * fixed, order == 2 and not fixed, tuple(STRIDES**bias_order))
        if equation.dirichlet and not equation.source.is_zero:
            factor = np.clip(EXIT_CANCELLATION_STEPS / (len(nodes) - 1), MIN_CHANGE_FACTOR, 2)
            result = replace(result, min_bias_factor=float(factor))
        if not equation.is_american:
            return result
        result = replace(
            result,
            residual_bias=max(RESIDUAL_BIAS_AMERICAN / (len(nodes) - 1) ** 0.5, RESIDUAL_BIAS),
            # Shorter steps would hide the loss of a rule that was fitted to long ones.
            may_refine=False,
            model_stride=min(model_step * 4**fixed, 4),
        )
        # Optimal switching has only the model's rule.
        strides = np.ones_like(STRIDES) if equation.is_switching else STRIDES
        return result._with_exercise_rules(equation, np.maximum(strides, result.model_stride))

    @property
    def has_boundary_shifts(self) -> bool:
        return any(level.boundary_shift for level in self.levels)

    def for_narrow_stopping_region(self, equation: Equation) -> Richardson:
        """Return levels that all stop by the model's rule, and whose order is not trusted."""
        result = self._with_exercise_rules(equation, np.full(len(STRIDES), self.model_stride))
        return replace(result, residual_bias=1)

    def _with_exercise_rules(self, equation: Equation, rule_strides: Array) -> Richardson:
        """Give each level the exercise rule that is optimal for its entry of `rule_strides`."""
        shifts = compute_boundary_shift(rule_strides / self.model_stride)
        levels = [replace(a, boundary_shift=b) for a, b in zip(self.levels, shifts, strict=True)]
        result = replace(self, levels=tuple(levels))
        if equation.has_obstacle_kink:
            # The term that is left has order 1, so it is as large as the last change.
            return replace(result, biases=tuple(STRIDES**KINK_ORDER), max_bias_factor=1)
        losses = compute_exercise_losses(rule_strides)
        return replace(result, biases=tuple(losses), margin=MARGIN_AMERICAN)

    @classmethod
    def for_payoffs(cls, equation: Equation, nodes: Array) -> Richardson:
        """Return model-free levels, without substeps. One level suffices if the steps are exact."""
        if equation.has_exact_payoffs:
            level = Level(get_later_breakpoints(equation, nodes), 1, 2, is_model_free=True)
            return cls((level,), 0, False)
        order = min(equation.diffusion.weak_order, 1 if equation.rate_profile.is_singular else 2)
        if equation.box:
            order = min(order, equation.diffusion.neumann_order)
        if equation.dirichlet:
            # Exits may have any order from 1 on; this one gives the midpoint of the corrections.
            order = 1 if equation.jump_process else DIRICHLET_ORDER
        levels = (Level(nodes[::k], 1, 2, is_model_free=True) for k in STRIDES.tolist())
        mixed = equation.needs_substeps * min(MIXED_CANCELLATION_STEPS / (len(nodes) - 1), 1)
        return cls(tuple(levels), 0, True, tuple(STRIDES**order), mixed_order_bias=mixed)

    def with_shared_steps(self, equation: Equation) -> Richardson:
        """Share the finest level's paths, if the levels differ only in their stopping dates."""
        compares_stops = self.extrapolates and self.has_boundary_shifts
        return replace(self, shares_steps=compares_stops and equation.has_exact_steps)

    def with_single_step(self, equation: Equation) -> Richardson:
        """Append a level of one step, if its paths end where the other levels' do.

        It never evaluates the model, so it is by far the cheapest way to average g. It is only a
        control variate, and uses the explicit rule, which cannot overflow.
        """
        is_path_dependent = (
            equation.has_gradient_term
            or equation.source.nonlocal_count
            or equation.obstacle
            or equation.events
        )
        nodes = self.levels[-1].nodes
        if (
            is_path_dependent
            or not equation.has_exact_paths
            or len(nodes) == 2
            or self.levels[0].is_model_free
        ):
            return self
        return replace(self, levels=(*self.levels, Level(nodes[[0, -1]], 1, order=1)))

    @property
    def has_three_levels(self) -> bool:
        return len(self.levels) >= 3

    def build_contrasts(self) -> Array:
        """Return `[3, level]`, the weights of three differences.

        0: the extrapolation from the two finest levels, minus the main level. 1: that extrapolation
        minus the coarser pair's. 2: the extrapolation from the finest and the coarsest level, minus
        the main level, which has more bias but far less variance.
        """
        levels = np.eye(len(self.levels))
        if not self.has_three_levels:
            return np.zeros((3, len(levels)))

        def extrapolate(fine: int, coarse: int) -> Array:
            bias_ratio = self.biases[coarse] / self.biases[fine]
            return np.asarray((bias_ratio * levels[fine] - levels[coarse]) / (bias_ratio - 1))

        outer = extrapolate(0, 2)
        inner = extrapolate(0, 1) if self.biases[1] > MIN_BIAS_RATIO * self.biases[0] else outer
        main = levels[self.main]
        return np.stack([inner - main, inner - extrapolate(1, 2), outer - main])

    def build_extrapolation_weights(self) -> Array:
        """Return `[3, level]`: the weights of the extrapolated value, then of contrasts 0 and 1."""
        correction, change, _ = self.build_contrasts()
        return np.stack([np.eye(len(self.levels))[self.main] + correction, correction, change])
