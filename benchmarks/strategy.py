"""Our MirroredStrategy beside TensorFlow's, on two logical CPUs. The user's code is the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness, models
from benchmarks.harness import Row

CLASSES = {"stock": tf.distribute.MirroredStrategy, "ours": shared_vars.MirroredStrategy}


@functools.cache
def strategy_of(side: str) -> tf.distribute.Strategy:
    return CLASSES[side](shared_vars.split_cpu(2))


def inference(side: str, build: Callable[[], keras.Model]) -> Callable[[], Any]:
    strategy = strategy_of(side)
    with strategy.scope():
        model = build()
    step = tf.function(lambda x: strategy.run(model, (x,)), autograph=False)
    return functools.partial(step, tf.ones([1, *model.input_shape[1:]]))


def epoch(side: str, build: Callable[[], keras.Model]) -> Callable[[], Any]:
    """`fit` over 16 batches of 8."""
    with strategy_of(side).scope():
        model = build()
        model.compile("adam", "mse")
    x = np.random.default_rng(0).normal(size=(128, *model.input_shape[1:])).astype("float32")
    y = np.zeros((128, *model.output_shape[1:]), "float32")
    return functools.partial(model.fit, x, y, batch_size=8, verbose=0)


def start_up(side: str) -> float:
    shared_vars.split_cpu(2)
    tf.constant(0)
    return harness.seconds(lambda: inference(side, models.dense_stack)())


def rows() -> Iterator[Row]:
    for name, build in [
        ("200 dense layers", models.dense_stack),
        ("MobileNetV2", models.mobilenet),
        ("Transformer", models.transformer),
        ("4 large variables", functools.partial(models.dense_stack, 2, 4096)),
    ]:
        times = harness.interleave({side: inference(side, build) for side in CLASSES})
        yield Row(f"{name}, `run`: stock / ours", times["stock"], times["ours"])
    for name, build in [
        ("20 dense layers", functools.partial(models.dense_stack, 20)),
        ("Transformer of 2 blocks", functools.partial(models.transformer, 2)),
    ]:
        times = harness.interleave({side: epoch(side, build) for side in CLASSES}, rounds=15)
        yield Row(f"{name}, Keras `fit`: stock / ours", times["stock"], times["ours"])
    times = harness.alternate(start_up, CLASSES)
    yield Row("Build, trace and first `run`: ours / stock", times["ours"], times["stock"])
