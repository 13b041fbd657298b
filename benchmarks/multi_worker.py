"""A step of `fit` on two local workers, over what it cannot do without.

That floor is one process's step on the whole batch, plus one bare all-reduce of the gradient.
TensorFlow's own class runs tf_keras, since Keras 3's `fit` fails on it. PyTorch's DDP is measured
if PyTorch is installed.

Then a step on images, for each way in which the workers can come by their rows.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness, models, processes

Policy = tf.data.experimental.AutoShardPolicy
LOGICAL_CPUS = 1
OURS, ALONE, STOCK, DDP = "ours", "one process", "TensorFlow's class", "PyTorch's DDP"
# Model: the rows of a batch, the steps that are timed together, and the rounds.
CASES = {"perceptron": (64, 30, 9), "encoder": (8, 3, 5)}
IMAGE_BATCH, IMAGE_STEPS, IMAGE_ROUNDS = 32, 12, 9
UNCHECKED, EQUAL = "each worker's own arrays", "equal arrays"
SEEDED, UNSEEDED = "one that is seeded alike", "a generator that shuffles with no seed"
BY_ROWS, BY_FILES = "cropped records dealt by rows", "by files"
_side: dict[str, Any] = {}


def rows() -> Iterator[harness.Row]:
    workers = {OURS: 2, ALONE: 1}
    for side, package in ((STOCK, "tf_keras"), (DDP, "torch")):
        if importlib.util.find_spec(package):
            workers[side] = 2
    with contextlib.ExitStack() as stack:
        sides = {
            x: stack.enter_context(processes.started(n, _start, x)) for x, n in workers.items()
        }
        for name, (_, _, rounds) in CASES.items():
            turns = {side: (pools, _step, name) for side, pools in sides.items()}
            turns["all-reduce"] = sides[OURS], _all_reduce, name
            times = processes.take_turns(turns, rounds)
            floor = [a + b for a, b in zip(times.pop(ALONE), times.pop("all-reduce"))]
            for side, seconds in times.items():
                yield harness.Row(f"{name.capitalize()}: {side} / the floor", seconds, floor)
    yield from image_rows()


def image_rows() -> Iterator[harness.Row]:
    """Each pair has workers of its own, so that no other pair's allocations affect it."""
    with tempfile.TemporaryDirectory() as folder:
        _write_records(folder)
        for top, bottom in ((EQUAL, UNCHECKED), (UNSEEDED, SEEDED), (BY_ROWS, BY_FILES)):
            with processes.started(2, _start, OURS) as workers:
                turns = {x: (workers, _image_step, (x, folder)) for x in (top, bottom)}
                times = processes.take_turns(turns, IMAGE_ROUNDS)
            yield harness.Row(f"Images of 128 pixels: {top} / {bottom}", times[top], times[bottom])


def _write_records(folder: str) -> None:
    """Four files of JPEGs of 256 pixels."""
    for file in range(4):
        with tf.io.TFRecordWriter(f"{folder}/{file}") as writer:
            for _ in range(IMAGE_BATCH * (IMAGE_STEPS + 2) // 4):
                image = tf.image.resize(tf.random.uniform([32, 32, 3], 0, 255), [256, 256])
                writer.write(tf.io.encode_jpeg(tf.cast(image, tf.uint8)).numpy())


def _start(side: str, addresses: list[str], index: int) -> None:
    _side.update(name=side, index=index)
    if side == DDP:
        from benchmarks import torch_models

        torch_models.join(addresses, index)
    elif side == ALONE:
        _side["strategy"] = tf.distribute.get_strategy()
    else:
        task = {"type": "worker", "index": index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
        package = shared_vars if side == OURS else tf.distribute
        _side["strategy"] = package.MultiWorkerMirroredStrategy()


def _step(name: str) -> float:
    """The mean time from the end of one step to the end of the next, input included."""
    size, steps, _ = CASES[name]
    x, y = models.data_for(name, size * (steps + 1))
    if _side["name"] == DDP:
        from benchmarks import torch_models

        ends = torch_models.train(name, x, y, size)
    else:
        ends = _ends_of_steps(*_model(name), x, y, size)
    return float(np.mean(np.diff(ends)))


def _ends_of_steps(library: Any, model: Any, *data: Any, **options: Any) -> list[float]:
    ends = []
    clock = library.callbacks.LambdaCallback(
        on_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )
    model.fit(*data, shuffle=False, callbacks=[clock], verbose=0, **options)
    return ends


def _image_step(case: tuple[str, str]) -> float:
    """As `_step`. The data is endless, so no step finds its work done by an earlier prefetch."""
    ends = _ends_of_steps(*_image_model(), _images(*case), steps_per_epoch=IMAGE_STEPS + 2)
    return float(np.mean(np.diff(ends[1:])))


def _images(source: str, folder: str) -> Any:
    x, y = _image_arrays()
    if source in (SEEDED, UNSEEDED):
        random = np.random.default_rng(0 if source == SEEDED else None)
        orders = (random.permutation(len(x)).reshape(-1, IMAGE_BATCH) for _ in itertools.count())
        return ((x[rows], y[rows]) for order in orders for rows in order)
    if source in (EQUAL, UNCHECKED):
        rows = tf.data.Dataset.from_tensor_slices((x, y)).repeat()
        if source == EQUAL:
            return rows.batch(IMAGE_BATCH).prefetch(1)
        return _side["strategy"].distribute_datasets_from_function(
            lambda _: rows.batch(IMAGE_BATCH // 2)
        )

    def decode(record: tf.Tensor) -> Any:
        image = tf.image.random_crop(tf.io.decode_jpeg(record, 3), [128, 128, 3])
        return tf.cast(image, tf.float32) / 255, tf.cast(tf.strings.length(record) % 10, tf.int64)

    options = tf.data.Options()
    if source == BY_FILES:
        options.experimental_distribute.auto_shard_policy = Policy.FILE
    records = tf.data.TFRecordDataset([f"{folder}/{file}" for file in range(4)]).repeat()
    images = records.shuffle(64).map(decode, tf.data.AUTOTUNE)
    return images.batch(IMAGE_BATCH).prefetch(1).with_options(options)


@functools.cache
def _image_arrays() -> tuple[np.ndarray, np.ndarray]:
    random, rows = np.random.default_rng(0), IMAGE_BATCH * 4
    return random.random((rows, 128, 128, 3), "float32"), random.integers(10, size=rows)


@functools.cache
def _image_model() -> tuple[Any, Any]:
    import keras

    with _side["strategy"].scope():
        stack = [keras.layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32, 64)]
        head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)]
        model = keras.Sequential([keras.Input((128, 128, 3)), *stack, *head])
        model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return keras, model


@functools.lru_cache(maxsize=1)
def _model(name: str) -> tuple[Any, Any]:
    library = importlib.import_module("tf_keras" if _side["name"] == STOCK else "keras")
    with _side["strategy"].scope():
        model = getattr(models, name)(library=library)
        loss = library.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(library.optimizers.AdamW(), loss)
    return library, model


def _all_reduce(name: str) -> float:
    return harness.seconds(_reducer(name), CASES[name][1])


@functools.lru_cache(maxsize=1)
def _reducer(name: str) -> Callable[[], object]:
    """One collective of TensorFlow's, with nothing of ours around it."""
    size = _model(name)[1].count_params()
    keys = {"group_size": 2, "group_key": 77, "instance_key": size, "ordering_token": []}

    @tf.function
    def reduce(vector: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.CollectiveReduceV2(input=vector, merge_op="Add", final_op="Id", **keys)

    return functools.partial(reduce, tf.ones([size]))
