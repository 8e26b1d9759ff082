"""Control trajectories with linear feedback, as the first policy of a fit."""

from dataclasses import dataclass, field

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays
from highdim_tf._pilot.rollout import Rollout
from highdim_tf._simulation.replicas import Shards

# The feedback needs square matrices, so above this dimension the policy is open-loop.
MAX_FEEDBACK_WIDTH = 512
# The difference step for the Hessians, as a fraction of the noise and of the costate.
DIFFERENCE_STEP = 0.2


@dataclass(frozen=True)
class ControlTrajectories:
    """A path follows the trajectory nearest to it, and the Riccati feedback of g's curvature."""

    # Identifies the trajectories in comparisons and in checkpoint names.
    label: str
    nodes: Array = field(compare=False, repr=False)
    scale: Array = field(compare=False, repr=False)
    # `[trajectory, node or step, state_dim]`.
    states: Array = field(compare=False, repr=False)
    costates: Array = field(compare=False, repr=False)
    controls: Array = field(compare=False, repr=False)
    # For each trajectory, g's Hessian in x and minus F's in the gradient; empty without feedback.
    hessians: list[tuple[Array, Array]] = field(compare=False, repr=False)

    @classmethod
    def from_table(cls, rollout: Rollout, table: Arrays, rows: Array) -> ControlTrajectories:
        """Build the trajectories from `rows` of a table that `search_branches` returned."""
        states, costates, controls = (table[k][rows] for k in ("states", "costates", "controls"))
        scale, sign, hessians = table["scale"], float(table["sign"]), []
        if sign and len(scale) <= MAX_FEEDBACK_WIDTH:
            pairs = zip(states[:, -1], costates, strict=True)
            hessians = [_compute_hessians(rollout, x, p, scale, sign) for x, p in pairs]
        label = ",".join(map(str, rows))
        return cls(label, table["nodes"], scale, states, costates, controls, hessians)

    @property
    def stiffness(self) -> float:
        """The fastest rate at which the control at g pulls paths together."""
        rates = (np.abs(np.linalg.eigvals(a @ b)).max() for a, b in self.hessians)
        return float(max(rates, default=0))

    def get_costate(self, s: float, x: Shards) -> Shards:
        return self._evaluate_policy(s, x)[0]

    def get_control(self, s: float, x: Shards) -> Shards:
        return self._evaluate_policy(s, x)[1]

    def transport_offsets(self, s: float, offsets: Array) -> Array:
        """Return what the first trajectory's feedback leaves at time s of `offsets` at time 0."""
        if not self.hessians:
            return offsets
        (terminal, response), horizon = self.hessians[0], self.nodes[-1]
        identity, rates = np.eye(len(terminal)), terminal @ response
        return offsets @ np.linalg.solve(
            identity + horizon * rates, identity + (horizon - s) * rates
        )

    def find_nearest(self, s: float, points: Array) -> tuple[Array, Array]:
        """Return the trajectory nearest to each point at time s, and the point's offset from it."""
        step = self._find_step(s)
        fraction = (s - self.nodes[step]) / (self.nodes[step + 1] - self.nodes[step])
        centres = (1 - fraction) * self.states[:, step] + fraction * self.states[:, step + 1]
        indices = np.argmin([np.square((points - c) / self.scale).sum(1) for c in centres], 0)
        return indices, points - centres[indices]

    def _find_step(self, s: float) -> int:
        return int(np.searchsorted(self.nodes[1:-1], s + 1e-9 * self.nodes[-1]))

    def _evaluate_policy(self, s: float, x: Shards) -> tuple[Shards, Shards]:
        points, step = x.numpy(), self._find_step(s)
        indices, offsets = self.find_nearest(s, points)
        costates, controls = self.costates[indices, step], self.controls[indices, step]
        for index, (terminal, response) in enumerate(self.hessians):
            relaxation = np.eye(len(terminal)) + (self.nodes[-1] - s) * terminal @ response
            change = offsets[indices == index] @ np.linalg.solve(relaxation, terminal)
            costates[indices == index] += change
            controls[indices == index] -= change @ response
        return x.shard_like(costates, points.dtype), x.shard_like(controls, points.dtype)


def _compute_hessians(
    rollout: Rollout, end: Array, costates: Array, scale: Array, sign: float
) -> tuple[Array, Array]:
    """Return the parts of both Hessians that have the given `sign`, so that feedback is stable."""

    def differentiate(name: str, x_steps: Array, costate_steps: Array) -> Array:
        up, down = (
            rollout.evaluate_source(
                end + side * np.diag(x_steps), costates.mean(0) + side * np.diag(costate_steps)
            )[name]
            for side in (1, -1)
        )
        return (
            finite_or_zero(up.astype(np.float64) - down) / (2 * (x_steps + costate_steps))[:, None]
        )

    def project(matrix: Array) -> Array:
        eigenvalues, vectors = np.linalg.eigh(sign * (matrix + matrix.T) / 2)
        return np.asarray(sign * (vectors * eigenvalues.clip(0)) @ vectors.T)

    magnitude = np.abs(costates * scale).max() or 1
    terminal = differentiate("gradient", DIFFERENCE_STEP * scale, 0 * scale)
    response = differentiate("control", 0 * scale, DIFFERENCE_STEP * magnitude / scale)
    return project(terminal), project(-response)
