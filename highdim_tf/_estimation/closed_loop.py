"""Simulate paths under a model's control and exercise rule, and record them on the host."""

from itertools import pairwise
from typing import Any

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation import model_eval
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.paths import Accumulator, PathState, simulate_paths
from highdim_tf._simulation.replicas import Shards

# The minimum total step count, unless the paths are exact and there is no source.
FINE_STEPS = 64
# The relative tolerance within which dF/du counts as independent of u.
RATE_ROUNDING = 1e-4


class PathPayoffs:
    """Each path's accumulated reward and final payoff, discounted to its start."""

    def __init__(self, count: int) -> None:
        self.discount: Array = np.ones(count)
        self.accrued, self.payoff = np.zeros((2, count))
        self.stop, self.has_exited = np.full(count, np.inf), np.zeros(count, bool)
        # x and u at the points where paths left the domain.
        self.exit: Arrays = {}

    def stop_paths(self, ends: Array, s: Array | float, value: Array) -> None:
        """Stop the active paths in the mask `ends` at time `s`, with the terminal `value`."""
        ends = ends & np.isinf(self.stop)
        self.stop = np.where(ends, s, self.stop)
        self.payoff = np.where(ends, self.accrued + self.discount * value, self.payoff)


class ClosedLoop(Accumulator[Arrays]):
    """Simulates under `model`, or without one, and records at `nodes`.

    Each interval between nodes is divided into `splits` steps.
    """

    def __init__(
        self,
        engine: Engine,
        model: ValueFunction | None,
        nodes: Array,
        rng: np.random.Generator,
        min_steps: int = FINE_STEPS,
    ) -> None:
        self.engine, self.equation, self.model = engine, engine.equation, model
        self.nodes, self.rng = nodes, rng
        is_exact = self.equation.has_exact_paths and self.equation.source.is_zero
        self.splits = 1 if is_exact else -(-min_steps // (len(nodes) - 1))

    def run(self, starts: Array, stops: bool = True) -> Arrays:
        """Return `x`, `u`, `discount`, `margin` and any `controls`, `[path, node, ...]`.

        Also return by path the `payoff`, and as `stop` the s at which it was exercised, exited or
        was terminated by an event. If `stops` is false, paths continue beyond that time.
        """
        engine, self.freezes_stopped_paths = self.engine, stops
        feature_count = self.model.feature_count if self.model else 0
        shard_count, shard_size = engine.plan_shards(len(starts), feature_count)
        padded = np.resize(starts, (shard_count * shard_size, self.equation.state_dim))
        pieces = (np.linspace(*ends, self.splits + 1)[1:] for ends in pairwise(self.nodes))
        grid = np.concatenate([self.nodes[:1], *pieces])
        outputs = simulate_paths(
            engine, grid, engine.to_device(padded, shard_count), self.rng, self
        )
        return {name: array[: len(starts)] for name, array in outputs.items()}

    def init(self, state: PathState) -> None:
        self.account = PathPayoffs(state.x.size)
        self.records: list[Arrays] = []
        self._record_node(state.x)

    def apply_events(self, state: PathState, node_index: int) -> None:
        """Also evaluate the model for the next step, at each of `nodes` but the last."""
        if node_index % self.splits or node_index == len(state.nodes) - 1:
            return
        engine, account, s, x = self.engine, self.account, state.nodes[node_index], state.x
        super().apply_events(state, node_index)
        self.evaluation = self._evaluate(s, 1, state.x)
        if engine.get_event_inputs(s):
            u_after = self.evaluation["u"]
            outputs = engine.apply_event_values(x, s, x.shard_like(u_after, engine.dtype))
            u, derivative = outputs["u"].values(), outputs["slope"].values()
            account.stop_paths(derivative == 0, s, u)
            account.accrued += account.discount * (u - derivative * u_after)
            account.discount = account.discount * derivative

    def advance(self, state: PathState) -> None:
        state.advance(self.evaluation["control"])

    def update(self, state: PathState) -> None:
        """Integrate the running reward and the discount by the trapezoidal rule."""
        account, start, h = self.account, self.evaluation, state.step_size
        if "exit_probability" in state.step_outputs:
            self._sample_exits(account, start, state.step_outputs, state.start_time, h)
        end = self._evaluate(state.end_time, -1, state.x)
        end_discount = account.discount * np.exp(h * (start["rate"] + end["rate"]) / 2)
        end_flow = end["flow"] + self._compute_control_correction(start, end)
        if self.equation.robin:
            change, growth = state.integrate_flux(end["u"])
            is_known = self.model or self.equation.robin.is_affine
            inflow = change - (growth - 1) * end["u"] if is_known else np.nan
            account.accrued += (account.discount + end_discount) / 2 * inflow
            end_discount = end_discount * growth
        account.accrued += h * (account.discount * start["flow"] + end_discount * end_flow) / 2
        account.discount, self.evaluation = end_discount, end
        if (state.index + 1) % self.splits == 0:
            self._record_node(state.x)

    def finalize(self, state: PathState) -> Arrays:
        records, self.records = self.records, []
        outputs = {name: np.stack([record[name] for record in records], 1) for name in records[0]}
        return outputs | {"stop": self.account.stop, "payoff": self.account.payoff}

    def _record_node(self, x: Shards) -> None:
        """Record the paths at the next of `nodes`, and stop those for which that is optimal."""
        account, s = self.account, self.nodes[len(self.records)]
        evaluation = self._evaluate(s, -1, x)
        record = {"x": x.numpy(), "discount": account.discount}
        record |= model_eval.select_keys(evaluation, "u", "margin", "controls")
        if self.freezes_stopped_paths and self.records:
            has_just_exited = account.has_exited & self.was_active
            for name, values in record.items():
                latest = np.where(has_just_exited, account.exit.get(name, values).T, values.T)
                record[name] = np.where(self.was_active, latest, self.records[-1][name].T).T
        self.records.append(record)
        is_last = len(self.records) == len(self.nodes)
        account.stop_paths((evaluation["margin"] < 0) | is_last, s, evaluation["u"])
        self.was_active: Array = np.isinf(account.stop)

    def _sample_exits(
        self,
        payoffs: PathPayoffs,
        step_start: dict[str, Any],
        moved: dict[str, Shards],
        s: float,
        h: float,
    ) -> None:
        """Sample which paths exit in a step from its exit probabilities, and stop them."""
        probability = moved["exit_probability"].values()
        has_exited = (self.rng.random(len(probability)) < probability) & np.isinf(payoffs.stop)
        boundary_value, elapsed = (
            moved[name].values() / probability for name in ("exit_payoff", "elapsed")
        )
        growth = np.exp(h * elapsed * step_start["rate"])
        payoffs.stop_paths(
            has_exited, s + h * elapsed, growth * boundary_value + h * elapsed * step_start["flow"]
        )
        payoffs.has_exited |= has_exited
        for name, values in (("x", moved["exit"].numpy()), ("u", boundary_value)):
            payoffs.exit[name] = np.where(has_exited, values.T, payoffs.exit.get(name, values).T).T

    def _compute_control_correction(
        self, step_start: dict[str, Any], step_end: dict[str, Any]
    ) -> Any:
        """Return the correction to the end's `flow`, since the path used the start's control."""
        if step_start["control"] is None:
            return 0.0
        return (
            (step_end["control"].values() - step_start["control"].values()) * step_end["gradient"]
        ).sum(1)

    def _evaluate(self, s: float, side: int, x: Shards) -> dict[str, Any]:
        """Return `u`, `margin`, `control`, dF/du as `rate`, and the running reward `flow`.

        The last is F - rate * u - control . grad u.
        """
        equation, zeros = self.equation, np.zeros(x.size)
        if not self.model:
            return {"margin": zeros + np.inf, "control": None} | self._evaluate_without_model(
                s, side, x
            )
        outputs = self.engine.evaluate_model(self.model, s, side, x, self.rng)
        u, rate, source = (
            outputs[k].values() if k in outputs else zeros for k in ("u", "rate", "source")
        )
        may_stop = side < 0 and "margin" in outputs and equation.may_stop(s)
        evaluation: dict[str, Any] = {"u": u, "rate": rate, "flow": source - rate * u}
        evaluation["control"] = outputs.get("control")
        if self.model.policy:
            inputs = {"t": equation.to_time(s, side), "x": x.numpy(), "u": outputs["u"].numpy()}
            (policy,) = self.model.policy("control", **inputs, grad_u=outputs["gradient"].numpy())
            evaluation["controls"] = np.asarray(policy)
        if "control" in outputs:
            evaluation["gradient"] = outputs["gradient"].values()
            evaluation["flow"] -= (outputs["control"].values() * evaluation["gradient"]).sum(1)
        return evaluation | {"margin": outputs["margin"].values() if may_stop else zeros + np.inf}

    def _evaluate_without_model(self, s: float, side: int, x: Shards) -> Arrays:
        """Like `_evaluate`, with g for u. `flow` is NaN unless F is local and linear in u."""
        source, zeros = self.equation.source, np.zeros(x.size)
        g = self.engine.evaluate_g(x)["u"].values()
        if source.is_zero or source.nonlocal_count or self.equation.has_gradient_term:
            return {"u": g, "rate": zeros, "flow": zeros if source.is_zero else zeros + np.nan}
        inputs, dtype = {"t": self.equation.to_time(s, side), "x": x.numpy()}, self.engine.dtype
        trials = [inputs | {"u": u.astype(dtype)} for u in (zeros, g, 1 + 2 * np.abs(g))]
        rates = [
            np.asarray(source.differentiate(trial, [], ("u",)).get("u", zeros)) for trial in trials
        ]
        is_linear = np.allclose(rates[1:], rates[0], RATE_ROUNDING, 0)
        flow = np.asarray(source.evaluate(trials[0], [])) if is_linear else zeros + np.nan
        return {"u": g, "rate": rates[0].astype(np.float64), "flow": flow}
