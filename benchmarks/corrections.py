"""What training like one device costs on even batches, which need none of the corrections."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness, models
from benchmarks.harness import Row

REPLICAS = 4


def _with_dropout_and_normalization() -> keras.Model:
    layers = keras.layers
    stack = [keras.Input((784,))]
    for width in (256, 128, 128, 128):
        stack += [layers.Dense(width, "relu"), layers.BatchNormalization(), layers.Dropout(0.1)]
    return keras.Sequential([*stack, layers.Dense(10)])


def _convolutional() -> keras.Model:
    layers = keras.layers
    stack = [keras.Input((32, 32, 3))]
    for width in (16, 32, 64, 128):
        stack += [layers.Conv2D(width, 3, 2, "same"), layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(10)])


# Name: the model and the rows of a batch.
CASES = {
    "Perceptron": (models.perceptron, 64),
    "Transformer of 4 blocks": (lambda: models.transformer(4), 32),
    "Perceptron with BatchNormalization and Dropout": (_with_dropout_and_normalization, 64),
    "Convolutions with BatchNormalization": (_convolutional, 64),
}


def step(case: str, like_one_device: bool) -> Callable[[], object]:
    """A function that runs one step of `fit`. Whole epochs are too noisy to show a few percent."""
    build, batch_size = CASES[case]
    devices = [f"CPU:{index}" for index in range(REPLICAS)]
    strategy = shared_vars.MirroredStrategy(
        devices, like_one_device=like_one_device, pack=True, trace_once=True
    )
    with strategy.scope():
        model = build()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(), loss, metrics=["accuracy"])
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10 * batch_size, *model.input_shape[1:])).astype("float32")
    batches = tf.data.Dataset.from_tensor_slices((x, rng.integers(0, 10, len(x)))).batch(batch_size)
    model.fit(batches, shuffle=False, verbose=0)
    endless = strategy.experimental_distribute_dataset(batches.cache().repeat())
    return functools.partial(model.train_function, iter(endless))


def rows() -> Iterator[Row]:
    for case in CASES:
        times = harness.interleave({"on": step(case, True), "off": step(case, False)}, 151)
        yield Row(f"{case}: `like_one_device` on / off", times["on"], times["off"])
