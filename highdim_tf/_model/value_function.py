"""The model of u(s, x) at all time steps, which solvers fit and solutions evaluate and export."""

import json
import math
from functools import cached_property
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from highdim_tf._core.archive import select_by_prefix
from highdim_tf._core.numerics import clip_with_mask
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._model import conditioned
from highdim_tf._model.anchor import Anchor
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.bodies import Body, LimitedHeads, LinearHeads, TanhUnits, Units
from highdim_tf._model.conditions import AbsorbingEdge, Events
from highdim_tf._model.diagnostics import Diagnostics
from highdim_tf._model.features import PAYOFF, RADIUS, Features, Inputs
from highdim_tf._model.links import Link, create_default_link
from highdim_tf._model.network import SpaceTimeNetwork
from highdim_tf._model.obstacle import Obstacle
from highdim_tf._model.part import Part, Weight, assemble_layers
from highdim_tf._model.periodic import PeriodicCell
from highdim_tf._model.pilot_statistics import PilotStatistics, TrainingProgress
from highdim_tf._model.start_network import StartNetwork
from highdim_tf._model.switching import Switching
from highdim_tf._model.time_basis import TimeBasis


class PointCost(NamedTuple):
    elementwise: float
    multiply_adds: float


class ValueFunction(Part, keras.Model):
    """x -> features -> body -> link -> the maximum of continuation value and obstacle."""

    g: Traced
    features: Features
    body: Body
    link: Link
    time_basis: TimeBasis
    obstacle: Obstacle | None = None
    edge: AbsorbingEdge | None = None
    events: Events | None = None
    # Where the feature `RADIUS` exceeds this, non-local terms use g, and paths for log u end.
    truncation_radius: Weight = np.inf
    # The optimal `control`, from t, x, u and its gradient.
    policy: Traced | None = None
    # In the solution for one component of a system, its index: the last coordinate of every state.
    component: int | None = None
    anchor: Anchor | None = None
    start_network: StartNetwork | None = None
    # Whether all of the above, g too, describes log u.
    exponentiates: bool = False
    # Whether the equation keeps u non-negative, so that negative values are replaced by 0.
    is_nonnegative: bool = False
    cell: PeriodicCell | None = None

    @classmethod
    def from_g(cls, equation: Equation, basis: TimeBasis, features: Features) -> Self:
        """Return the default model, with one zero tanh unit and heads that reproduce g."""
        dtype, obstacle = equation.dtype, None
        if equation.obstacle:
            reward = equation.obstacle.traced
            obstacle = Obstacle(dtype=dtype, reward=reward, is_american=equation.is_american)
            if equation.is_switching:
                fields = {name: getattr(obstacle, name) for name in obstacle.roles}
                obstacle = Switching(dtype=dtype, components=equation.component_count, **fields)
        units: list[Units] = [
            TanhUnits(dtype=dtype, kernel=np.zeros((features.count, 1)), bias=np.zeros(1)),
        ]
        heads = build_heads_for_g(features, units, basis.nodes)
        periodic = equation.periodic
        return cls(
            dtype=dtype,
            g=equation.g.traced,
            features=features,
            body=LinearHeads(dtype=dtype, units=units, heads=heads),
            link=create_default_link(equation),
            time_basis=basis,
            obstacle=obstacle,
            cell=PeriodicCell(dtype=dtype, low=periodic.low, period=periodic.period)
            if periodic
            else None,
            events=Events.from_equation(equation, np.asarray(basis.nodes))
            if equation.events
            else None,
        )

    def call(self, x: Tensor, when: Tensor, gradient: bool = False) -> Tensors:
        """Evaluate u at `when` = (s, a nearby s that selects the one-sided limit, t).

        `when` has the dtype of `time_basis`. Returns `u`, `g`, the `features`, the `curvature`
        coefficients of the pre-activation, whether x is `inside` the truncation radius, and on
        request, in a graph, the `gradient`. An obstacle adds its `reward`, the `continuation`
        value, and the `margin` by which that is higher: all three at s if it is American, and
        otherwise at the stencil's exercise date. An American one also adds the `reward_gradient`.
        """
        if self.exponentiates:
            inner = self._drop_field("exponentiates").call(x, when, gradient)
            inner |= {name: tf.exp(inner[name]) for name in ("u", "g")}
            return inner | (
                {"gradient": inner["u"][:, None] * inner["gradient"]} if gradient else {}
            )
        if self.is_nonnegative:
            inner = self._drop_field("is_nonnegative").call(x, when, gradient)
            if gradient:
                inner["gradient"] *= tf.cast(inner["u"] >= 0, x.dtype)[:, None]
            return inner | {"u": tf.maximum(inner["u"], 0)}
        if self.component is not None:
            state = tf.pad(x, [[0, 0], [0, 1]], constant_values=self.component)
            inner = self._drop_field("component").call(state, when, gradient)
            return inner | ({"gradient": inner["gradient"][:, :-1]} if gradient else {})
        if self.cell:
            return self._drop_field("cell").call(self.cell.call(x), when, gradient)
        if self.anchor:
            inner = self._drop_field("anchor").call(x, when, gradient)
            boundary_factor = (
                conditioned.compute_free_fraction(self, x, when[0], gradient) if self.edge else None
            )
            return inner | self.anchor.call(x, when[0], inner, boundary_factor)
        if self.start_network:
            inner_model = self._drop_field("start_network")
            return self.start_network.evaluate_model(inner_model, x, when, gradient)
        if isinstance(self.obstacle, Switching):
            return self.obstacle.evaluate_model(self._drop_field("obstacle"), x, when, gradient)
        if self.edge or self.events:
            return conditioned.evaluate_model(self, x, when, gradient)
        s, lookup, t = tf.unstack(when, 3)
        row, now = self.time_basis.call(s, lookup)
        instants = [now]
        if self.obstacle and not self.obstacle.is_american:
            date, t = self.time_basis.get_next_date(row, now)
            instants.append(date)

        g, g_gradient = _evaluate_user_function(self.g, gradient, x=x)
        features, scaled, pull_back = self.features.linearise(x, self.link.invert(g))
        inputs = Inputs(features, scaled, g, x)
        outputs, body_pull_back = self.body.linearise(inputs, instants)
        columns = [tf.split(output, [1, 2], 1) for output in outputs]
        pre_activations = [tf.squeeze(pre_activation, 1) for pre_activation, _ in columns]
        values = [self.link.call(pre_activation) for pre_activation in pre_activations]
        results = {"g": g, "features": features, "curvature": columns[0][1]}
        # Whether each value is within its limits. None stands for 1.
        masks: list[Tensor | None] = [None] * len(instants)
        for index, instant in enumerate(instants):
            if limits := self.body.get_limits(instant):
                values[index], masks[index] = clip_with_mask(values[index], *limits)
        if masks[0] is not None:
            results["curvature"] *= tf.expand_dims(masks[0], 1)
        results["u"] = values[0]
        results["inside"] = tf.gather(features, RADIUS, axis=1) < self.truncation_radius

        # u is a linear combination of the values and the reward. A coefficient of None stands for
        # 1.
        coefficients: list[Tensor | None] = [None]
        reward_gradient = None
        if self.obstacle:
            american, continuation = self.obstacle.is_american, values[-1]
            date_weight = lookup <= s if american else tf.reduce_sum(now.weights * date.weights)
            date_weight, t = tf.cast(date_weight, x.dtype), tf.cast(t, x.dtype)
            reward, reward_gradient = (
                (g, g_gradient)
                if self.is_obstacle_g
                else _evaluate_user_function(self.obstacle.reward, gradient, x=x, t=t)
            )
            margin = self.obstacle.call(continuation, reward)
            results |= {"margin": margin, "reward": reward, "continuation": continuation}
            results["u"] += date_weight * tf.nn.relu(-margin)
            stopped = date_weight * tf.cast(margin < 0, x.dtype)
            coefficients = [1 - stopped] if american else [None, -stopped]
        if gradient:
            arguments = pre_activations, values, coefficients, masks
            cotangents = list(map(self._differentiate_link, *arguments, strict=True))
            by_features, by_scaled, by_g, by_x = body_pull_back(cotangents)
            total = pull_back(by_features, by_scaled)
            if by_x is not None:
                total += by_x
            if g_gradient is not None:
                via_features = self.link.pull_back(g, self.features.payoff.pull_back(by_features))
                total += (
                    tf.expand_dims(via_features if by_g is None else via_features + by_g, 1)
                    * g_gradient
                )
            if reward_gradient is not None:
                total += tf.expand_dims(stopped, 1) * reward_gradient
            results["gradient"] = total
            if self.is_american:
                results["reward_gradient"] = (
                    tf.zeros_like(x) if reward_gradient is None else reward_gradient
                )
        return results

    def evaluate_first_node(self, x: Tensor, gradient: bool = False) -> Tensors:
        """Return the outputs at node 0, the only node of a model from `extract_step`."""
        s, t = self.time_basis.nodes[0], self.time_basis.times[0]
        return self.call(x, tf.stack([s, s, t]), gradient)

    def build_design(self, x: Tensor) -> Tensors:
        """Return the inputs of a fit: the `Inputs` by name, and those of `Body.build_design`."""
        (g,) = self.g("value", x=x)
        inputs = Inputs(*self.features.linearise(x, self.link.invert(g))[:2], g)
        return {
            "features": inputs.features,
            "scaled": inputs.scaled,
            "g": g,
        } | self.body.build_design(inputs)

    @cached_property
    def approximant(self) -> Approximant:
        return Approximant(self)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics()

    @cached_property
    def pilot_stats(self) -> PilotStatistics:
        return PilotStatistics(self.diagnostics.scale)

    @cached_property
    def progress(self) -> TrainingProgress | None:
        return None

    @property
    def tensors(self) -> Tensors:
        """The weights, as arguments for a kernel. Only those that changed are converted again."""
        if self.built:
            return {name: tf.convert_to_tensor(weight) for name, weight in self.named_weights()}
        converted = self._tensor_cache
        for name, array in self.named_weights():
            if name not in converted or converted[name][0] is not array:
                converted[name] = array, tf.constant(array)
        return {name: tensor for name, (_, tensor) in converted.items()}

    @property
    def arrays(self) -> Arrays:
        return {name: np.asarray(weight) for name, weight in self.named_weights()}

    @property
    def nodes(self) -> Array:
        return np.asarray(self.time_basis.nodes)

    @property
    def log_link(self) -> bool:
        return self.link.is_log

    @property
    def is_network(self) -> bool:
        """Whether the body is the general network, and not a fit on a few features."""
        return isinstance(self.body, SpaceTimeNetwork)

    @property
    def is_american(self) -> bool:
        return bool(self.obstacle and self.obstacle.is_american)

    @property
    def is_obstacle_g(self) -> bool:
        """Whether the obstacle is g, so that one evaluation serves both."""
        is_g = self.obstacle and self.obstacle.reward.fingerprint == self.g.fingerprint
        return bool(is_g and not (self.edge or self.events))

    @property
    def exercise_nodes(self) -> Array:
        """Whether the obstacle applies at each node."""
        return self.time_basis.dates | self.is_american

    @property
    def feature_count(self) -> int:
        return self.body.width

    @property
    def cost_per_point(self) -> PointCost:
        """The cost of one evaluation, for the cost model."""
        state_dim = int(self.features.centre.shape[0])
        products = sum(block.multiply_adds for block in self.features.blocks)
        # Twenty stands for the arrays with one number per point.
        fitted_cost = (
            20 + state_dim + self.body.count_passes(),
            products + self.body.count_multiply_adds(state_dim),
        )
        return PointCost(*conditioned.compute_point_cost(self, *fitted_cost))

    def shift_initial_value(self, old: float, new: float) -> None:
        """Make step 0 pass through `new` at x0, where its continuation value is `old`."""
        if not self.log_link:
            self.body.shift_initial_value(old, new)
        elif old * new > 0:
            self.body.shift_initial_value(math.log(abs(old)), math.log(abs(new)))

    def add_limits(self) -> Self:
        """Return a model with `LimitedHeads`, unless a log link bounds u already."""
        assert isinstance(self.body, LinearHeads)
        return self if self.log_link else self.replace(body=LimitedHeads.from_body(self.body))

    def replace(self, **changes: Any) -> Self:
        model = super().replace(**changes)
        model.__dict__.update(
            diagnostics=self.diagnostics, pilot_stats=self.pilot_stats, progress=self.progress
        )
        return model

    def copy(self, weights: Arrays | None = None) -> ValueFunction:
        """Return new layers with the same weights, or with `weights`, keyed as in `arrays`."""
        description, graphs = self.describe()
        model: ValueFunction = assemble_layers(description, weights or self.arrays, graphs)
        model.__dict__.update(
            diagnostics=self.diagnostics, pilot_stats=self.pilot_stats, progress=self.progress
        )
        return model

    def extract_step(self, node: int) -> ValueFunction:
        """Return a copy that holds only the time step `node`."""
        step_weights = {
            f"body.{name}": weight[None] for name, weight in self.body.get_step(node).items()
        }
        step_weights |= self.time_basis.select_node(node).named_weights("time_basis.")
        if self.events:
            step_weights["events.acts"] = self.arrays["events.acts"][node : node + 1]
        model = self.copy(self.arrays | step_weights)
        del model.__dict__["diagnostics"]
        return model

    def to_state(self) -> Arrays:
        """Return the architecture, weights and diagnostics as arrays, without the graphs."""
        state = {"layers": np.frombuffer(json.dumps(self.describe()[0]).encode(), np.uint8)}
        for group, arrays in (
            ("weights", self.arrays),
            ("diagnostics", self.diagnostics.to_arrays()),
        ):
            state |= {f"{group}/{name}": array for name, array in arrays.items()}
        return state

    @staticmethod
    def from_state(state: Arrays, graphs: dict[str, Traced]) -> ValueFunction:
        layers = json.loads(state["layers"].tobytes())
        model = assemble_layers(layers, select_by_prefix(state, "weights/"), graphs)
        if not isinstance(model, ValueFunction):
            raise TypeError("its layers are not a value function")
        model.__dict__["diagnostics"] = Diagnostics.from_arrays(
            select_by_prefix(state, "diagnostics/")
        )
        return model

    @cached_property
    def _tensor_cache(self) -> dict[str, tuple[Array, Tensor]]:
        return {}

    def _drop_field(self, field: str) -> Self:
        """Return a shallow proxy for graph code, with `field` set to None."""
        proxy = object.__new__(type(self))
        proxy.__dict__.update({name: getattr(self, name) for name in self.roles} | {field: None})
        return proxy

    def _differentiate_link(
        self, pre_activation: Tensor, u: Tensor, *weights: Tensor | None
    ) -> Tensor | None:
        """Return the derivative of `u` times all `weights` in `pre_activation`, as a column.

        None stands for 1.
        """
        factors = [
            factor
            for factor in (self.link.differentiate(pre_activation, u), *weights)
            if factor is not None
        ]
        return tf.expand_dims(math.prod(factors[1:], start=factors[0]), 1) if factors else None


def build_heads_for_g(features: Features, units: list[Units], nodes: Array) -> Array:
    """Return heads that reproduce g at every node."""
    heads = np.zeros((len(nodes), features.count + sum(each.width for each in units), 3))
    slope = float(features.payoff.kernel[PAYOFF])
    heads[:, [0, PAYOFF], 0] = -float(features.bias[PAYOFF]) / slope, 1 / slope
    return heads


def _evaluate_user_function(
    function: Traced, gradient: bool, **inputs: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Evaluate a user function, and its gradient in x if that is requested and exists."""
    if gradient and "d_x" in function.outputs:
        value, derivative = function("value", "d_x", **inputs)
        return value, derivative
    return function("value", **inputs)[0], None
