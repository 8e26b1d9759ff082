"""Share one solve between two worker processes on this machine.

On a cluster, start `--worker` once per machine with that machine's TF_CONFIG.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

HOST, WORKERS = "127.0.0.1", 2


def run_worker(checkpoint_dir):
    # Imported here because the launcher has no use for TensorFlow.
    import tensorflow as tf

    import highdim_tf as hd

    # The strategy must exist before any other TensorFlow operation runs.
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    problem = hd.PIDEProblem(
        g=lambda x: tf.math.log((1 + tf.reduce_sum(x**2, -1)) / 2),
        f=lambda grad_u: -tf.reduce_sum(grad_u**2, -1),
        sigma=2**0.5,
        x0=[0.0] * 20,
        tspan=(0.0, 1.0),
        terminal=True,
    )
    solution = hd.solve(
        problem, rtol=2e-3, seed=0, strategy=strategy, checkpoint_dir=checkpoint_dir, verbose=False
    )
    index = strategy.cluster_resolver.task_id
    # One write, so that the workers' lines cannot interleave.
    sys.stdout.write(f"worker {index}: {solution.value:.6f} +/- {solution.error:.6f}\n")


def find_free_addresses(count):
    # All the sockets stay open together, so that no port is handed out twice.
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [f"{HOST}:{item.getsockname()[1]}" for item in sockets]


def launch_workers():
    cluster, workers = {"worker": find_free_addresses(WORKERS)}, []
    command = [sys.executable, __file__, "--worker", *sys.argv[1:]]
    try:
        for index in range(WORKERS):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            workers.append(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}))
        while (codes := [worker.poll() for worker in workers]) != [0] * WORKERS:
            if any(codes):
                sys.exit(f"A worker failed; the exit codes are {codes}.")
            time.sleep(0.1)
    finally:
        # A worker would wait indefinitely for a peer that has died.
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint-dir", help="record progress here, and resume from it")
    parser.add_argument("--worker", action="store_true", help="be the worker that TF_CONFIG names")
    arguments = parser.parse_args()
    if arguments.worker:
        run_worker(arguments.checkpoint_dir)
    else:
        launch_workers()
