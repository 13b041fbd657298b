"""What `shard=True` saves and costs.

`python -m benchmarks --only=sharding` times `fit` on logical CPUs. The memory peaks and the bytes
that cross between devices need GPUs, and emulated ones will do:

EMULATED_GPUS=4 python -m tests.emulated_gpu -m benchmarks.sharding [memory] [traffic]

Traffic is counted with one row on each device. `benchmarks.generation` is for decoding.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness, models

ROWS = 8  # For each device.


def dense_layers() -> keras.Model:
    layers = [keras.layers.Dense(1024, "tanh", use_bias=False) for _ in range(16)]
    return keras.Sequential([keras.Input((1024,)), *layers])


def table() -> keras.Model:
    layers = keras.layers
    lookup = [keras.Input((16,), dtype="int32"), layers.Embedding(2**19, 64)]
    return keras.Sequential([*lookup, layers.GlobalAveragePooling1D(), layers.Dense(1)])


def vgg16() -> keras.Model:
    """Inputs of 64 x 64 leave it 40M weights, of which one layer has 17M."""
    return keras.applications.VGG16(weights=None, input_shape=(64, 64, 3), classes=10)


MODELS: dict[str, Callable[[], keras.Model]] = {
    "16 dense layers of 1024 x 1024": dense_layers,
    "One table of 128 MiB": table,
    "Encoder, 22M weights": models.encoder,
    "VGG16": vgg16,
}


def prepared(name: str, devices: list[str], shard: bool, rows: int) -> tuple[keras.Model, Any, Any]:
    """A model that is compiled with Adam, and so many rows of inputs and targets for it."""
    with shared_vars.MirroredStrategy(devices, shard=shard).scope():
        model = MODELS[name]()
        model.compile("adam", "mse", jit_compile=False)
    random, shape = np.random.default_rng(0), (rows, *model.input_shape[1:])
    tables = [x.input_dim for x in model.layers if isinstance(x, keras.layers.Embedding)]
    x = random.integers(0, max(tables), shape, "int32") if tables else random.random(shape, "f")
    return model, x, random.random((rows, model.output_shape[1]), "f")


def gpus() -> list[str]:
    return [device.name for device in tf.config.list_logical_devices("GPU")]


def peak_mib(name: str, shard: bool) -> float:
    """Of the fullest GPU, from the start of the process to the end of `fit`."""
    batch = ROWS * len(gpus())
    model, x, y = prepared(name, gpus(), shard, 3 * batch)
    model.fit(x, y, batch_size=batch, verbose=0)
    return max(tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in gpus()) / 2**20


def traffic(name: str, shard: bool) -> float:
    """The most that one GPU sends to the others or receives from them in a step, against a ring."""
    count = len(gpus())
    model, x, y = prepared(name, gpus(), shard, count)
    with model.distribute_strategy.scope():
        model.optimizer.build(model.trainable_variables)
    weights = sum(4 * np.prod(weight.shape) for weight in model.trainable_weights)
    return bytes_moved(model, x, y).max() / (2 * (count - 1) / count * weights)


def bytes_moved(model: keras.Model, x: Any, y: Any) -> np.ndarray:
    """What each device sends, and what each receives, on the edges of a partitioned step's graph.

    The step is run, since the number of rows that a lookup moves depends on the batch.
    """
    strategy = model.distribute_strategy
    count = len(strategy.extended.worker_devices)

    def position(op: tf.Operation) -> int:
        """An op that names no device runs where its variable is, or else on the first."""
        beside = (y.device for x in op.inputs for y, inner in op.graph.captures if inner is x)
        return tf.DeviceSpec.from_string(op.device or next(beside, "")).device_index or 0

    @tf.function(autograph=False)
    def measured(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        strategy.partition(model.train_step)((x, y))
        edges = {
            (tensor.ref(), position(tensor.op), position(op))
            for op in tf.compat.v1.get_default_graph().get_operations()
            for tensor in op.inputs
            if tensor.dtype != tf.resource and position(tensor.op) != position(op)
        }
        totals = []
        for reference, source, target in edges:
            ends = np.zeros((2, count), "int64")
            ends[0, source] = ends[1, target] = reference.deref().dtype.size
            totals.append(tf.size(reference.deref(), tf.int64) * ends)
        return tf.add_n(totals)

    return measured(x, y).numpy()


def rows() -> Iterator[harness.Row]:
    devices = [device.name for device in tf.config.list_logical_devices("CPU")]
    batch, steps = ROWS * len(devices), 4
    for name in ("Encoder, 22M weights", "One table of 128 MiB"):
        calls = {}
        for side in ("sharded", "mirrored"):
            model, x, y = prepared(name, devices, side == "sharded", steps * batch)
            calls[side] = lambda m=model, x=x, y=y: m.fit(x, y, batch_size=batch, verbose=0)
        times = harness.interleave(calls, rounds=9)
        yield harness.Row(f"{name}: `fit`, sharded / not", times["sharded"], times["mirrored"])


def main(figures: list[str]) -> None:
    print(f"| On {len(gpus())} GPUs | Default | `shard=True` |\n|---|---|---|")
    dense, lookup, *others = MODELS
    cases = {
        "memory": (peak_mib, [dense, lookup], "peak of the fullest", "{:.0f} MiB"),
        "traffic": (traffic, [dense, *others], "bytes of the busiest / a ring's", "{:.2f}x"),
    }
    for measure, names, what, form in (cases[figure] for figure in figures or cases):
        for name in names:
            sides = (harness.in_fresh_process(measure, name, shard) for shard in (False, True))
            print(f"| {name}: {what} |", " | ".join(map(form.format, sides)), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
