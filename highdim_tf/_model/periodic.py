"""The layer that makes a model periodic."""

from highdim_tf._core.types import Tensor
from highdim_tf._equation.periodic import wrap_points
from highdim_tf._model.part import Part, Weight


class PeriodicCell(Part):
    """Wraps x into the cell on which the model was fitted. A period of 0 exempts a coordinate."""

    low: Weight
    period: Weight

    def call(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        return wrap_points(x, self.low[:width], self.period[:width])
