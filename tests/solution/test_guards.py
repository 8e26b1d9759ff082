"""What a saved file may hold: pure operations, and no more bytes than its size accounts for."""

import base64
import io
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd
from highdim_tf._core import archive
from highdim_tf._core.traced import Traced
from highdim_tf._equation.equation import Equation
from highdim_tf._solution.purity import find_impure_operations, is_pure
from highdim_tf._solution.storage import MODEL
from tests.support import growing_bump, norm2


def ordinary_functions(bump):
    layers = [keras.layers.Dense(4, "gelu"), keras.layers.Dropout(0.1)]
    layers += [keras.layers.BatchNormalization(), keras.layers.LayerNormalization()]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    normal = tfp.distributions.MultivariateNormalTriL(0.0, tf.eye(3), validate_args=True)

    def matrices(x):
        return tf.eye(3) + tf.einsum("bi,bj->bij", x, x)

    def looped(x):
        return tf.map_fn(lambda row: tf.cond(row[0] > 0, lambda: row[1], lambda: row[2]), x)

    return [
        model,
        looped,
        normal.prob,
        lambda x: tfp.math.interp_regular_1d_grid(x[:, 0], -3.0, 3.0, tf.range(9.0)),
        lambda x: tfp.math.erfcx(x[:, 0]) + tfp.stats.percentile(x, 50.0, axis=-1),
        lambda x: tf.linalg.logdet(matrices(x)) + tf.linalg.eigvalsh(matrices(x))[:, 0],
        lambda x: tf.math.igamma(2.0, norm2(x)) + tf.math.special.spence(norm2(x)),
        lambda x: tf.debugging.check_numerics(norm2(tf.sort(x)[:, 1:]), "g"),
        lambda x: bump(1, x),
    ]


def test_ordinary_functions_are_pure(bump):
    for index, g in enumerate(ordinary_functions(bump)):
        traced = Equation(growing_bump(g=lambda x, g=g: g(x)), "float32").g.traced
        assert find_impure_operations(traced.graph) == set(), index


def test_operations_with_side_effects_are_not_pure():
    refused = """ReadFile MatchingFiles ImmutableConst GenerateVocabRemapping DecodeProtoV2
        EncodeProto InitializeTableFromTextFile InitializeTableFromTextFileV2 RecordInput Skipgram
        TFRecordDataset CacheDataset DatasetToSingleElement ReaderRead DebugIdentity Copy PrintV2
        WriteFile SaveV2 RestoreV2 PyFuncStateless EagerPyFunc XlaCallModule XlaCustomCall Abort
        MlirPassthroughOp VarHandleOp FileSystemSetConfiguration _Send NoSuchOperation"""
    assert [name for name in refused.split() if is_pure(name)] == []


def test_purity_check_includes_nested_functions():
    def read_file(given):
        x = given["x"]
        return {"value": tf.cond(x > 0, lambda: x, lambda: tf.size(tf.io.read_file("never")))}

    graph = Traced.from_function(read_file, {"x": tf.TensorSpec([], tf.int32)}).graph
    assert find_impure_operations(graph) == {"ReadFile"}
    graph.library.function.add().signature.name = "ReadFile"
    assert find_impure_operations(graph) == {"ReadFile"}


def create_zip(members, compression):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return buffer.getvalue()


def test_unzipped_size_is_capped(bump, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MIN_SIZE_LIMIT", 2**20)
    bump.save(path := tmp_path / "solution")
    members = archive.unpack_zip(path.read_bytes())
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
    )
    zip_bomb = create_zip({"a.npy": bytes(2**23)}, zipfile.ZIP_DEFLATED)
    false_header_zip = create_zip({"a.npy": header.getvalue() + bytes(8)}, zipfile.ZIP_STORED)
    for field, reason in (
        (bytes(2**23), "unzip to"),
        (zip_bomb, "unzip to"),
        (false_header_zip, "reshape"),
    ):
        path.write_bytes(create_zip(members | {MODEL: field}, zipfile.ZIP_DEFLATED))
        with pytest.raises(ValueError, match=f"not a saved highdim_tf solution.*{reason}"):
            hd.load(path)
    network = bump.networks[0]
    for field, reason in ((zip_bomb, "unzip to"), (false_header_zip, "reshape")):
        with pytest.raises(ValueError, match=reason):
            network.from_config(network.get_config() | {"model": base64.b64encode(field).decode()})


def test_packed_archive_always_unpacks(monkeypatch):
    monkeypatch.setattr(archive, "MIN_SIZE_LIMIT", 2**10)
    assert archive.unpack_zip(archive.pack_zip({"zeros": bytes(2**20)})) == {"zeros": bytes(2**20)}
    arrays = {"flag": np.array(True), "none": np.zeros((0, 3)), "turned": np.eye(2, 3, 1).T}
    packed = archive.pack_arrays(arrays)
    for actual in (archive.unpack_arrays(packed), dict(np.load(io.BytesIO(packed)))):
        np.testing.assert_equal(actual, arrays)
