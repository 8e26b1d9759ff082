"""The base class of the model's Keras layers, and the serialisation of a tree of them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import (
    Annotated,
    Any,
    ClassVar,
    Self,
    dataclass_transform,
    get_origin,
)

import keras
import numpy as np

from highdim_tf._core.traced import Traced

# An array, or a list of arrays. Keras's optimizers may change a `Trained` one.
Weight = Annotated[Any, "fixed"]
Trained = Annotated[Any, "trained"]
type Description = dict[str, Any]
# The only classes that a saved file can name.
REGISTRY: dict[str, type[Part]] = {}


@dataclass_transform(kw_only_default=True, eq_default=False)
class _DataclassLayer(keras.Layer):
    """Tells type checkers that the fields of subclasses are their constructors' arguments."""


class Part(_DataclassLayer):
    """A layer that declares its fields as a dataclass does.

    A field holds weights, a `Part` or a list of them, a frozen graph, or a plain JSON value. All
    but the weights' values and shapes is the architecture. Saved files hold the names of classes
    and fields, so a renamed one needs a migration, and a new field needs a default.

    As in any Keras layer, `build` creates the variables. Until then the weights are arrays, which a
    solve passes to its kernels, so it creates no variables. For the same reason, layers invoke each
    other's `call` directly.
    """

    # Each field's kind of weight, or None.
    roles: ClassVar[dict[str, str | None]] = {}
    dtype: str

    def __init_subclass__(cls) -> None:
        REGISTRY[cls.__name__] = cls
        cls.roles = cls.roles | {
            name: kind.__metadata__[0] if get_origin(kind) is Annotated else None
            for name, kind in cls.__annotations__.items()
            if get_origin(kind) is not ClassVar
        }

    def __init__(self, *, dtype: str, **fields: Any) -> None:
        super().__init__(dtype=dtype, autocast=False, name=type(self).__name__)
        defaults = {name: getattr(type(self), name) for name in self.roles.keys() - fields.keys()}
        for name, value in (defaults | fields).items():
            if self.roles[name]:
                self.assign(**{name: value})
            else:
                setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras searches every attribute for layers, which is most of what a new layer costs.
        if self.roles.get(name, "") is None or hasattr(value, "variables"):
            super().__setattr__(name, value)
        else:
            object.__setattr__(self, name, value)

    def build(self, input_shape: Any = None) -> None:
        for name, role in self.roles.items():
            value = getattr(self, name)
            if role:
                self.__dict__[name] = _map_field(
                    value, name, self._make_variable_factory(role == "trained")
                )
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, Part):
                    part.build()

    def assign(self, **weights: Any) -> None:
        """Replace weights. Their sizes may change until the layer is built."""
        for name, value in weights.items():
            if self.built:
                keras.tree.map_structure(keras.Variable.assign, getattr(self, name), value)
            else:
                self.__dict__[name] = _map_field(value, name, lambda _, weight: self._cast(weight))

    def replace(self, **changes: Any) -> Self:
        """Return a layer with `changes` applied, which shares the other fields."""
        fields = {name: getattr(self, name) for name in self.roles}
        return type(self)(dtype=self.dtype, **fields | changes)

    def named_weights(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yield (path, weight) for this layer and its descendants."""
        return ((prefix + path, read()) for path, read in self._weight_getters.items())

    def bind_weights(self, weights: Mapping[str, Any], prefix: str = "") -> Self:
        """Return a shallow proxy whose `call` uses `weights`, keyed as in `named_weights`.

        It replaces Keras's `stateless_call`, which would fix the weights' shapes in each trace.
        """

        def bind(path: str, item: Any) -> Any:
            return item.bind_weights(weights, f"{path}.") if isinstance(item, Part) else item

        proxy = object.__new__(type(self))
        for name, role in self.roles.items():
            transform = (lambda path, _: weights[path]) if role else bind
            proxy.__dict__[name] = _map_field(getattr(self, name), prefix + name, transform)
        return proxy

    def describe(self, prefix: str = "") -> tuple[Description, dict[str, Traced]]:
        """Return the architecture as JSON, and the graphs that it refers to."""
        graphs: dict[str, Traced] = {}

        def describe_entry(path: str, item: Any) -> Any:
            if isinstance(item, Traced):
                graphs[path] = item
                return {"graph": path}
            if isinstance(item, Part):
                item, child_graphs = item.describe(f"{path}.")
                graphs.update(child_graphs)
            return item

        description = {"layer": type(self).__name__, "dtype": self.dtype}
        for name, role in self.roles.items():
            transform = (lambda path, _: {"weight": path}) if role else describe_entry
            description[name] = _map_field(getattr(self, name), prefix + name, transform)
        return description, graphs

    @cached_property
    def _weight_getters(self) -> dict[str, Callable[[], Any]]:
        """A getter per weight path, cached because every kernel call lists the weights."""
        readers: dict[str, Callable[[], Any]] = {}

        def add(name: str, index: int | None, path: str) -> None:
            def get_value() -> Any:
                return getattr(self, name) if index is None else getattr(self, name)[index]

            if self.roles[name]:
                readers[path] = get_value
            elif isinstance(part := get_value(), Part):
                readers.update(
                    (f"{path}.{child_path}", getter)
                    for child_path, getter in part._weight_getters.items()
                )

        for name in self.roles:
            if isinstance(value := getattr(self, name), list):
                for index in range(len(value)):
                    add(name, index, f"{name}.{index}")
            else:
                add(name, None, name)
        return readers

    def _cast(self, weight: Any) -> Any:
        if not isinstance(weight, np.ndarray | np.generic | float | bool):
            return weight
        weight = np.asarray(weight)
        return weight.astype(self.dtype, copy=False) if weight.dtype.kind == "f" else weight

    def _make_variable_factory(self, trainable: bool) -> Callable[[str, Any], keras.Variable]:
        return lambda name, array: self.add_weight(
            shape=array.shape,
            initializer=lambda shape, dtype: array,
            dtype=array.dtype.name,
            trainable=trainable,
            autocast=False,
            name=name,
        )


def assemble_layers(
    description: Any, weights: Mapping[str, Any], graphs: Mapping[str, Traced]
) -> Any:
    """Rebuild the layers from the output of `Part.describe` and their `weights`."""
    if isinstance(description, list):
        return [assemble_layers(item, weights, graphs) for item in description]
    if not isinstance(description, dict):
        return description
    if "layer" not in description:
        ((kind, path),) = description.items()
        return {"weight": weights, "graph": graphs}[kind][path]
    fields = {name: assemble_layers(value, weights, graphs) for name, value in description.items()}
    if (layer := fields.pop("layer")) not in REGISTRY:
        raise UnknownPartError(layer)
    if unknown := fields.keys() - {"dtype", *REGISTRY[layer].roles}:
        raise UnknownPartError(f"{layer}.{min(unknown)}")
    return REGISTRY[layer](**fields)


class UnknownPartError(Exception):
    """A description names a layer or a field of a later release."""


def _map_field(value: Any, path: str, function: Callable[[str, Any], Any]) -> Any:
    """Apply `function(path, item)` to `value`, or to each of its items if it is a list."""
    if isinstance(value, list):
        return [function(f"{path}.{index}", item) for index, item in enumerate(value)]
    return function(path, value)
