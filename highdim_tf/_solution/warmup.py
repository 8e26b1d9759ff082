"""Write the requests that TensorFlow Serving runs when it loads an export.

The file is a TFRecord of `PredictionLog` messages. Only length-delimited fields are needed, so they
are encoded here, with the field numbers of tensorflow_serving/apis/{prediction_log,predict}.proto.
"""

import os
from collections.abc import Iterable

import tensorflow as tf

from highdim_tf._core import files
from highdim_tf._core.types import Arrays

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


def write_warmup_requests(directory: str, requests: Iterable[Arrays]) -> None:
    """Write one Predict request to the default signature for each dict of inputs."""
    path = files.gfile.join(directory, WARMUP_FILE)
    files.gfile.makedirs(os.path.dirname(path))
    with tf.io.TFRecordWriter(path) as writer:
        for inputs in requests:
            # PredictRequest.model_spec.signature_name
            request = _encode_field(1, _encode_field(3, b"serving_default"))
            for name, array in inputs.items():
                tensor = tf.make_tensor_proto(array).SerializeToString()
                # One entry of the map PredictRequest.inputs
                entry = _encode_field(1, name.encode()) + _encode_field(2, tensor)
                request += _encode_field(2, entry)
            # PredictionLog.predict_log.request
            writer.write(_encode_field(6, _encode_field(1, request)))


def _encode_field(field_number: int, payload: bytes) -> bytes:
    """Return a length-delimited protobuf field: its tag, its length as a varint, and `payload`."""
    header, length = [field_number << 3 | 2], len(payload)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload
