"""Simulate the jumps of the equation's process, as graph code."""

from collections.abc import Callable

import tensorflow as tf

from highdim_tf._core.graph_assertions import assert_in_graph
from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.traced import Traced, compute_digest
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation import binding
from highdim_tf._equation.binding import Binder
from highdim_tf._equation.box import Box
from highdim_tf._equation.dynamics import Coefficient, with_parameters
from highdim_tf._equation.periodic import PeriodicBoundary
from highdim_tf._problem.processes import Jumps
from highdim_tf._problem.samplers import as_distribution, get_distributions

# The maximum jump count of one path in half a time step; each costs a pass over the batch.
MAX_JUMPS = 10_000
# The count is extrapolated from the current rate only after this many jumps, since a very large
# rate may be transient.
JUMPS_BEFORE_CHECK = 100
# A negative rate is rounding error if it is within this fraction of (maximum rate + 1 / step).
RATE_ROUNDING = 1e-6


class JumpProcess:
    """Compound Poisson jumps with exponential waiting times, exact for an x-dependent rate."""

    def __init__(
        self, binder: Binder, jumps: Jumps, box: Box | None, periodic: PeriodicBoundary | None
    ) -> None:
        self.dim, self.box = binder.dim, box
        self.rate = Coefficient(binder, "jumps rate", jumps.rate, ("t", "x"), binding.match_scalar)
        sizes = as_distribution(jumps.sizes, binder.dtype)
        size_dim = (sizes.batch_shape + sizes.event_shape).num_elements()

        def draw(inputs: Tensors) -> Tensors:
            z = sizes.sample(inputs["count"], seed=inputs["seed"])
            return {"z": tf.reshape(tf.cast(z, binder.dtype), [-1, size_dim])}

        specs = {"count": tf.TensorSpec([], tf.int32), "seed": tf.TensorSpec([2], tf.int32)}
        self.sizes = Traced.from_function(draw, specs, watched_variable=binder.watched_variable)
        binder.trial["z"] = draw({"count": len(binder.trial["x"]), "seed": (0, 0)})["z"].numpy()
        apply = jumps.apply or (lambda x, z: x + z)
        self.apply = binder.bind(
            "jumps apply", apply, ("x", "z"), binding.match_vector, positional=True
        )
        self.apply = periodic.wrap_result(binder, self.apply) if periodic else self.apply
        self.fingerprint = compute_digest(
            self.rate.fingerprint, self.sizes.fingerprint, self.apply.traced.fingerprint
        )

    def __call__(
        self,
        t: Tensor,
        h: Tensor,
        state: Tensor,
        seed: Tensor,
        extra_rate: Tensor | None = None,
        boosted: Tensor | None = None,
        is_active: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the state after jumps over a time `h`, a log likelihood ratio and the loop count.

        `boosted` paths jump at a rate raised by `extra_rate` wherever the true rate is positive.
        The ratio is the likelihood of a path's jumps at the raised rate over that at the true rate.
        A path stops jumping once `is_active(t, state)` is false.
        """
        count = tf.shape(state)[0]
        uniform = get_distributions().Uniform(tf.zeros([], state.dtype), tf.ones([], state.dtype))

        def apply_next_jump(
            state: Tensor,
            remaining_time: Tensor,
            seed: Tensor,
            iteration_count: Tensor,
            log_ratio: Tensor,
        ) -> tuple[Tensor, ...]:
            clock_seed, size_seed, seed = tf.unstack(tf.random.split(seed, 3))
            exponential = -tf.math.log1p(-uniform.sample(count, seed=clock_seed)) + 1e-30
            rate = tf.reshape(self.rate(t, state), [-1])
            if self.rate.bound:
                _require_non_negative(rate, h, state)
            # tf.abs makes a rate of -0.0 give a waiting time of +inf too.
            rate = tf.abs(tf.maximum(rate, 0))
            previous_time = tf.maximum(remaining_time, 0)
            if boosted is None:
                remaining_time -= exponential / rate
            else:
                extra = extra_rate * tf.cast(rate > 0, state.dtype)
                remaining_time -= exponential / tf.where(boosted, rate + extra, rate)
                log_ratio += tf.where(remaining_time > 0, tf.math.log1p(extra / rate), 0)
                log_ratio -= extra * (previous_time - tf.maximum(remaining_time, 0))
            expected = tf.reduce_max(tf.where(remaining_time > 0, rate * remaining_time, 0))
            assert_in_graph(
                (iteration_count < JUMPS_BEFORE_CHECK) | (iteration_count + expected < MAX_JUMPS),
                f"jumps rate is so high that a path needs more than {MAX_JUMPS:,} jumps in half a "
                "time step, which is the limit. If the rate explodes, cap it with tf.minimum; "
                "otherwise fold the small, frequent jumps into mu and sigma.",
            )
            (z,) = self.sizes("z", count=count, seed=size_seed)
            (destination,) = self.apply.traced("value", x=state, z=z)
            does_jump = (
                (remaining_time > 0) & self.box.contains(destination)
                if self.box
                else remaining_time > 0
            )
            x = tf.ensure_shape(
                tf.where(does_jump[:, None], destination, state[:, : self.dim]), [None, self.dim]
            )
            remaining_time, log_ratio = (
                tf.reshape(each, [count]) for each in (remaining_time, log_ratio)
            )
            state = with_parameters(x, state)
            if is_active:
                remaining_time = tf.where(
                    is_active(t, state), remaining_time, tf.zeros_like(remaining_time)
                )
            return state, remaining_time, seed, iteration_count + 1, log_ratio

        start = (state, tf.broadcast_to(tf.reshape(h, [-1]), [count]), tf.ensure_shape(seed, [2]))
        accumulators = tf.zeros([], state.dtype), tf.zeros([count], state.dtype)
        state, _, _, iteration_count, log_ratio = tf.while_loop(
            lambda _, remaining_time, *__: tf.reduce_any(remaining_time > 0),
            apply_next_jump,
            (*start, *accumulators),
        )
        return state, log_ratio, iteration_count


def _require_non_negative(rate: Tensor, h: Tensor, state: Tensor) -> None:
    max_rate = tf.reduce_max(zero_non_finite(rate))
    is_valid = rate >= -RATE_ROUNDING * (max_rate + 1 / tf.reshape(h, [-1]))
    # A diverged path is reported as divergence instead.
    assert_in_graph(
        tf.reduce_all(is_valid | ~tf.math.is_finite(tf.reduce_sum(state, 1))),
        "jumps rate is negative or NaN at points that the paths reach. Correct it, or write "
        "tf.nn.relu(...) if it is meant to be 0 there.",
    )
