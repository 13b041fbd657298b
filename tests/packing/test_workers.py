"""Two worker processes pack alike and follow the plain optimizer."""

import json
import os
import pathlib
import socket
import subprocess
import sys

WORKER = """
import keras, tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
from tests.packing import training

def make():
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer

ours, theirs = training.twins(make, on=strategy)
assert strategy.num_replicas_in_sync == 2 * len(strategy.extended.worker_devices)
training.assert_close(ours.train(50).state(), theirs.train(50).state())
assert training.buckets(ours.optimizer) == [["a/kernel", "b/kernel"], ["a/bias", "b/bias"]]
"""


def free_addresses(count):
    sockets = [socket.create_server(("localhost", 0)) for _ in range(count)]
    addresses = [f"localhost:{s.getsockname()[1]}" for s in sockets]
    for s in sockets:
        s.close()
    return addresses


def test_two_workers():
    cluster = {"worker": free_addresses(2)}
    workers = []
    try:
        for index in range(2):
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            environment = {**os.environ, "TF_CONFIG": json.dumps(config)}
            environment["PYTHONHASHSEED"] = str(index + 1)
            root = pathlib.Path(__file__).parents[2]
            workers.append(
                subprocess.Popen([sys.executable, "-c", WORKER], cwd=root, env=environment)
            )
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
