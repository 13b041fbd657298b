"""Exports a model, merges it, serves it from a Session, and swaps in new weights while it serves.

Run it with `python examples/serve_merged.py`.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from absl import app, flags

_LAYERS = flags.DEFINE_integer("layers", 50, "Residual layers in the model.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 200, "Training steps after the export.", lower_bound=1)
_REQUESTS = flags.DEFINE_integer("requests", 500, "Requests to time.", lower_bound=1)
_WIDTH = 16


class Model(tf.Module):
    """Many small layers, so that variables are much of the cost of a request."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        shape = (_WIDTH, _WIDTH)
        self.kernels = [tf.Variable(tf.random.normal(shape, stddev=0.01)) for _ in range(layers)]
        self.biases = [tf.Variable(tf.zeros(_WIDTH)) for _ in range(layers)]

    @tf.function(input_signature=[tf.TensorSpec([None, _WIDTH], name="x")])
    def __call__(self, x: tf.Tensor) -> dict[str, tf.Tensor]:
        for kernel, bias in zip(self.kernels, self.biases):
            x += tf.tanh(x @ kernel + bias) / len(self.kernels)
        return {"y": x}


class Server:
    """Plain TensorFlow: a Session, as TensorFlow Serving and the C API use."""

    def __init__(self, directory: str) -> None:
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        with self._session.graph.as_default():
            meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], directory)
        self._signature = meta_graph.signature_def["serving_default"]
        self._saver = meta_graph.saver_def

    def predict(self, x: np.ndarray) -> np.ndarray:
        signature = self._signature
        return self._session.run(signature.outputs["y"].name, {signature.inputs["x"].name: x})

    def restore(self, checkpoint: str) -> None:
        saver = self._saver
        self._session.run(saver.restore_op_name, {saver.filename_tensor_name: checkpoint})


def train(model: Model, x: np.ndarray, y: np.ndarray, steps: int) -> None:
    @tf.function
    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x)["y"] - y))
        weights = model.trainable_variables
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(2.0 * len(model.kernels) * gradient)
        return loss

    for done in range(1, steps + 1):
        loss = step()
        if done % max(1, steps // 4) == 0:
            print(f"  step {done} of {steps}: loss {loss:.5f}")


def compare_latency(servers: dict[str, Server], x: np.ndarray, requests: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in servers}
    for _ in range(requests):
        for name, server in servers.items():
            start = time.perf_counter()
            server.predict(x)
            times[name].append(time.perf_counter() - start)
    for name, samples in times.items():
        print(f"  {name}: median {1000 * np.median(samples):.3f} ms a request")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    tf.get_logger().setLevel("ERROR")
    tf.random.set_seed(0)
    x = np.random.default_rng(0).normal(size=(256, _WIDTH)).astype(np.float32)
    y = x + 0.5 * np.tanh(x[:, ::-1])

    with tempfile.TemporaryDirectory() as directory:
        source, merged = os.path.join(directory, "source"), os.path.join(directory, "merged")
        print("1. Exporting an untrained model")
        model = Model(_LAYERS.value)
        tf.saved_model.save(model, source, model.__call__)

        print("2. shared-vars merge source merged", flush=True)
        subprocess.run([sys.executable, "-m", "shared_vars", "merge", source, merged], check=True)

        print("3. Serving both from a Session")
        server = Server(merged)
        compare_latency({"source": Server(source), "merged": server}, x[:1], _REQUESTS.value)
        print(f"  served error: {np.mean(np.square(server.predict(x) - y)):.5f}")

        print("4. Training, and writing a checkpoint")
        train(model, x, y, _STEPS.value)
        # With the model as its root, a checkpoint names the variables as the export does.
        checkpoint = tf.train.Checkpoint(model).write(os.path.join(directory, "trained"))

        print("5. Restoring that checkpoint into the running Session")
        server.restore(checkpoint)
        print(f"  served error: {np.mean(np.square(server.predict(x) - y)):.5f}")


if __name__ == "__main__":
    app.run(main)
