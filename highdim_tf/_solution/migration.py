"""Load the models of formats 1 and 2: flat arrays, whose names imply the architecture."""

import base64
import json
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

import keras
import tensorflow as tf

from highdim_tf._core import archive
from highdim_tf._core.traced import GraphDef, Traced
from highdim_tf._core.types import Arrays, Tensor, Tensors
from highdim_tf._model import bodies, features
from highdim_tf._model.links import LogLink
from highdim_tf._model.obstacle import Obstacle
from highdim_tf._model.part import Trained, Weight
from highdim_tf._model.time_basis import TimeBasis
from highdim_tf._model.value_function import ValueFunction

LAST_VERSION = 2
MEMBER = "field.npz"
TIME_TABLE = ("nodes", "times", "stencil", "slopes", "offsets", "stops")
TRAINED_PREFIXES = ("heads", "hidden", "deep", "layer")
KEPT_DIAGNOSTICS = (
    "scale",
    "importance",
    "kinked",
    "explored",
    "ranges",
    "scatter",
    "track",
    "covered",
)


# Only old files hold the next two layers.
class DeepUnits(bodies.Units):
    """SiLU layers on x and the features."""

    kernels: Trained
    biases: Trained

    @property
    def width(self) -> int:
        return int(self.biases[-1].shape[0])

    def count_multiply_adds(self, coordinates: int) -> int:
        return (coordinates + bodies.NOMINAL_WIDTH) * bodies.NOMINAL_WIDTH

    def call(self, inputs: features.Inputs) -> Tensor:
        layer = tf.concat([inputs.scaled, inputs.features], 1)
        for kernel, bias in zip(self.kernels, self.biases, strict=True):
            layer = tf.nn.bias_add(layer @ kernel, bias)
            layer *= tf.sigmoid(layer)
        return layer


class PairProducts(features.Block):
    """Products of the two coordinates that each column of `left` and `right` selects."""

    left: Weight
    right: Weight

    def linearise(self, scaled: Tensor) -> tuple[Tensor, features.PullBack]:
        left, right = scaled @ self.left, scaled @ self.right

        def pull_back(by_features: Tensor) -> Tensor:
            cotangent = tf.matmul(by_features, self.kernel, transpose_b=True)
            by_left = tf.matmul(cotangent * right, self.left, transpose_b=True)
            return by_left + tf.matmul(cotangent * left, self.right, transpose_b=True)

        return (left * right) @ self.kernel, pull_back


class FlatModel:
    """The weights, graphs and diagnostics of a format 1 or 2 model."""

    def __init__(self, arrays: Arrays) -> None:
        settings = json.loads(arrays["settings"].tobytes())
        self.is_american = settings["is_american"]
        self.graphs = {
            name: Traced(GraphDef.FromString(arrays[f"graph_{name}"].tobytes()), *ports)
            for name, ports in settings["ports"].items()
        }
        self.notes = archive.select_by_prefix(arrays, "note_")
        others = ("note_", "graph_", "settings")
        self.weights = {k: v for k, v in arrays.items() if not k.startswith(others)}
        self.dtype = self.weights["centre"].dtype.name

    def migrate(self) -> ValueFunction:
        model = self.layers({})
        for name in self.notes.keys() & KEPT_DIAGNOSTICS:
            note = self.notes[name]
            setattr(model.diagnostics, name, note if note.ndim else note.item())
        model.diagnostics.losses = _collect_numbered(self.notes, "losses", 0)
        return model

    def layers(self, changed: Mapping[str, Any]) -> ValueFunction:
        """Return current layers on the saved weights, or on `changed` (arrays or tensors)."""
        weights, dtype, obstacle = {**self.weights, **changed}, self.dtype, None
        if "obstacle" in self.graphs:
            obstacle = Obstacle(
                dtype=dtype,
                reward=self.graphs["obstacle"],
                is_american=self.is_american,
                floor=weights["floor"],
            )
        return ValueFunction(
            dtype=dtype,
            g=self.graphs["g"],
            features=self._build_features(weights),
            body=self._build_body(weights),
            link=LogLink(dtype=dtype, active=weights["log_link"], ceiling=weights["ceiling"]),
            time_basis=TimeBasis(dtype="float64", **{name: weights[name] for name in TIME_TABLE}),
            obstacle=obstacle,
            truncation_radius=weights["rim"],
        )

    def _build_features(self, weights: dict[str, Any]) -> features.Features:
        dtype, logarithm = self.dtype, None
        blocks: list[features.Block] = [
            features.PolynomialSums(dtype=dtype, kernel=_collect_numbered(weights, "power", 1))
        ]
        if "extreme_rates" in weights:
            kernel, rate = weights["extreme_rows"], weights["extreme_rates"][0]
            blocks.append(features.SoftExtremes(dtype=dtype, kernel=kernel, rate=rate))
        if "factors" in weights:
            kernel, (left, right) = weights["product_rows"], (weights["factors"][k] for k in (0, 1))
            blocks.append(PairProducts(dtype=dtype, kernel=kernel, left=left, right=right))
        if "log_floor" in weights:
            logarithm = features.LogCoordinates(dtype=dtype, floor=weights["log_floor"])
        return features.Features(
            dtype=dtype,
            centre=weights["centre"],
            inverse_scale=weights["inverse_scale"],
            bias=weights["index_bias"],
            payoff=features.Payoff(dtype=dtype, kernel=weights["payoff_row"]),
            blocks=blocks,
            logarithm=logarithm,
        )

    def _build_body(self, weights: dict[str, Any]) -> bodies.Body:
        dtype = self.dtype
        if "network" in self.graphs:
            return bodies.NetworkPerStep(
                dtype=dtype,
                network=self.graphs["network"],
                parameters=_collect_numbered(weights, "layer", 0),
                affine=weights["affine"],
            )
        units: list[bodies.Units] = [
            bodies.TanhUnits(dtype=dtype, kernel=weights["hidden"], bias=weights["hidden_bias"])
        ]
        if kernels := _collect_numbered(weights, "deep", 1):
            biases = [weights["deep1_bias"], weights["deep2_bias"]]
            units.append(DeepUnits(dtype=dtype, kernels=kernels, biases=biases))
        return bodies.LinearHeads(dtype=dtype, units=units, heads=weights["heads"])


# The current class takes over this registered name, and delegates old files to this one.
@keras.saving.register_keras_serializable("highdim_tf")
class StepNetwork(keras.Model):
    """A step network from an old `.keras` file, which locates its variables by this class's name.

    The variables keep their order, so the state of the file's optimizer also loads.
    """

    def __init__(self, field: str, **options: Any) -> None:
        flat = FlatModel(archive.unpack_arrays(base64.b64decode(field)))
        super().__init__(**{"dtype": flat.dtype} | options)
        self._named = {
            name: self.add_weight(
                shape=array.shape,
                initializer=keras.initializers.Constant(array),
                dtype=array.dtype.name,
                trainable=name.startswith(TRAINED_PREFIXES),
                name=name,
            )
            for name, array in flat.weights.items()
            if name not in (*TIME_TABLE, "log_link")
        }

        def evaluate(weights: Tensors, x: Tensor) -> Tensor:
            layers = flat.layers(weights)
            tensors = {name: tf.convert_to_tensor(w) for name, w in layers.named_weights()}
            return layers.bind_weights(tensors).evaluate_first_node(x)["u"][:, None]

        specs = {name: tf.TensorSpec(v.shape, v.dtype) for name, v in self._named.items()}
        points = tf.TensorSpec([None, len(flat.weights["centre"])], flat.dtype)
        self._evaluate = tf.function(evaluate, autograph=False).get_concrete_function(specs, points)
        self._field, self.built = field, True

    def call(self, inputs: Tensor) -> Tensor:
        return self._evaluate({k: tf.convert_to_tensor(v) for k, v in self._named.items()}, inputs)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (input_shape[0], 1)

    def get_config(self) -> dict[str, Any]:
        return {"field": self._field, "name": self.name, "trainable": self.trainable}


def _collect_numbered(arrays: Mapping[str, Any], stem: str, first: int) -> list[Any]:
    """Return the consecutive entries named `stem` plus an index, starting at index `first`."""
    names = takewhile(arrays.__contains__, (f"{stem}{index}" for index in count(first)))
    return [arrays[name] for name in names]
