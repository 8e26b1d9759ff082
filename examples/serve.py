"""Export a solution, serve it over HTTP, and compare the replies with the solution.

The small server here stands in for TensorFlow Serving. It follows its directory layout and the row
form of its REST predict API, so the same export and request are meant for

    tensorflow_model_server --rest_api_port=8501 --model_name=front --model_base_path=<directory>

Each row of a request has its own t and x.
"""

import json
import tempfile
import threading
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import tensorflow as tf

import highdim_tf as hd

HOST, MODEL_NAME, DIM = "127.0.0.1", "front", 5
PREDICT_PATH = f"/v1/models/{MODEL_NAME}:predict"


class ModelServer(HTTPServer):
    """Serves the highest numbered version under `base_path` on a free port."""

    def __init__(self, base_path):
        versions = [directory for directory in base_path.iterdir() if directory.name.isdigit()]
        self.model = tf.saved_model.load(
            str(max(versions, key=lambda directory: int(directory.name)))
        )
        super().__init__((HOST, 0), PredictHandler)

    def predict(self, request):
        signature = self.model.signatures[request.get("signature_name", "serving_default")]
        inputs, rows = {}, request["instances"]
        for name, spec in signature.structured_input_signature[1].items():
            value = np.asarray([row[name] for row in rows], spec.dtype.as_numpy_dtype)
            spec.shape.assert_is_compatible_with(value.shape)
            inputs[name] = tf.constant(value)
        outputs = {name: value.numpy().tolist() for name, value in signature(**inputs).items()}
        return [{name: outputs[name][i] for name in outputs} for i in range(len(rows))]


class PredictHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path == PREDICT_PATH:
                status, reply = (
                    HTTPStatus.OK,
                    {"predictions": self.server.predict(json.loads(body))},
                )
            else:
                status, reply = HTTPStatus.NOT_FOUND, {"error": f"Post to {PREDICT_PATH}."}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            status, reply = HTTPStatus.BAD_REQUEST, {"error": f"{type(error).__name__}: {error}"}
        encoded = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)


def query(port, t, x):
    connection = HTTPConnection(HOST, port, timeout=60)
    try:
        rows = [{"t": time, "x": point} for time, point in zip(t.tolist(), x.tolist(), strict=True)]
        body = json.dumps({"instances": rows})
        connection.request("POST", PREDICT_PATH, body, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    finally:
        connection.close()
    if "error" in reply:
        raise RuntimeError(reply["error"])
    rows = reply["predictions"]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def main():
    problem = hd.PIDEProblem(
        g=lambda x: tf.sigmoid(tf.reduce_sum(x, -1)),
        f=lambda u: u * (1 - u),
        sigma=0.5,
        x0_sample=hd.UniformSampling([-0.5] * DIM, [0.5] * DIM),
        tspan=(0.0, 1.0),
    )
    solution = hd.solve(problem, rtol=1e-2, seed=0)
    t, x = np.linspace(0.25, 1, 4), np.random.default_rng(0).uniform(-0.4, 0.4, (4, DIM))

    with tempfile.TemporaryDirectory() as directory:
        solution.export(Path(directory, "1"))
        with ModelServer(Path(directory)) as server:
            threading.Thread(target=server.serve_forever).start()
            try:
                served = query(server.server_port, t, x)
            finally:
                server.shutdown()

    print("served u:", served["u"])
    print("solved u:", solution(t, x))
    print("covered: ", served["covered"])
    for name, expected in (("u", solution(t, x)), ("grad_u", solution.gradient(t, x))):
        print(f"largest difference in {name}: {np.abs(served[name] - expected).max():.1e}")


if __name__ == "__main__":
    main()
