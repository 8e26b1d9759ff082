"""Named integrals as columns of a field, for a problem whose sigma names u or an integral."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor
from highdim_tf._equation.binding import Binder
from highdim_tf._equation.box import Box
from highdim_tf._equation.source import IntegralTerm, match_entries, repeat_per_draw
from highdim_tf._problem.integrals import NonLocal

# Graph code from points `[row, d]` to u and its gradient.
Evaluator = Callable[[Tensor], tuple[Tensor, Tensor]]


class FieldIntegral(IntegralTerm):
    """An integral that occupies `column_count` columns of the state."""

    def __init__(
        self, binder: Binder, index: int, key: str, term: NonLocal, box: Box | None
    ) -> None:
        super().__init__(binder, index, f"integral[{key!r}]", term, box, match_entries)
        names, self.kernel = {*self.h.names}, self.h
        self.column_count = math.prod(self.h.shape)
        self.is_pairwise = self.shifted or bool(names & {"x", "u", "grad_u"})
        is_bounded = not self.is_unbounded or (box and box.closed.all())
        if not (is_bounded or {"x", "y"} <= names):
            raise ValueError(
                f"integral[{key!r}] extends over all of space, where the error of u has no bound "
                "once sigma names u or an integral. Use UniformSampling on a box that holds the "
                "integrand, or write an Expectation."
            )

    def evaluate(self, evaluate_u: Evaluator, t: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return h, `[draw, row, column]`, at `x`, `[row, d]`, and `y`, `[draw, row or 1, d]`."""
        arguments, names = {"t": t, "x": x}, {*self.h.names}
        if names & {"u", "grad_u"}:
            arguments |= zip(("u", "grad_u"), evaluate_u(x), strict=True)
        draw_count, row_count = tf.shape(y)[0], tf.shape(x)[0]
        arguments = repeat_per_draw(arguments, draw_count)
        at_y = {"y": tf.reshape(y, [-1, self.dim])}
        if names & {"u_y", "grad_u_y"}:
            at_y |= zip(("u_y", "grad_u_y"), evaluate_u(at_y["y"]), strict=True)
        for name, rows in at_y.items():
            shape = [] if name == "u_y" else [self.dim]
            rows = tf.reshape(rows, [draw_count, -1, *shape])
            rows = tf.broadcast_to(rows, [draw_count, row_count, *shape])
            arguments[name] = tf.reshape(rows, [-1, *shape])
        values = tf.reshape(self.h.traced("value", **arguments)[0], [-1, self.column_count])
        values += tf.zeros_like(arguments["y"][:, :1])
        return tf.reshape(values, [draw_count, row_count, self.column_count])

    def create_sections(
        self,
        evaluate_u: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        count: int,
        rng: np.random.Generator,
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return h at `count` fixed draws, `[row, draw, column]`, as graph code of t and x."""
        offsets = self.sample(count, rng.integers(2**31, size=2, dtype=np.int32)).astype(self.dtype)
        uniforms: Array = rng.random(offsets.shape).astype(self.dtype)

        def evaluate(t: Tensor, x: Tensor) -> Tensor:
            y, mass = tf.constant(offsets[:, None]), 1
            if self.is_confined:
                y, log_mass = self.sample_within_box(x, uniforms[:, None])
                mass = tf.cast(tf.exp(log_mass), x.dtype)[..., None]
            y += self._get_centre(x)
            y = tf.clip_by_value(y, self.box.low, self.box.high) if self.box else y
            return tf.transpose(mass * self.evaluate(partial(evaluate_u, t), t, x, y), [1, 0, 2])

        return evaluate
