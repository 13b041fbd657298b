"""What training like one device costs on even batches, which need none of the corrections."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import keras
import numpy as np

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


# Name: the model, the rows of a batch and the batches of an epoch.
CASES = {
    "perceptron": (models.perceptron, 64, 100),
    "transformer of 4 blocks": (lambda: models.transformer(4), 32, 20),
    "perceptron with BatchNormalization and Dropout": (_with_dropout_and_normalization, 64, 50),
}


def epoch(case: str, like_one_device: bool) -> Callable[[], object]:
    """A function that runs one epoch of `fit`."""
    build, batch_size, batches = CASES[case]
    devices = [f"CPU:{index}" for index in range(REPLICAS)]
    strategy = shared_vars.MirroredStrategy(
        devices, like_one_device=like_one_device, pack=True, trace_once=True
    )
    with strategy.scope():
        model = build()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(), loss, metrics=["accuracy"])
    rng = np.random.default_rng(0)
    x = rng.normal(size=(batch_size * batches, *model.input_shape[1:])).astype("float32")
    y = rng.integers(0, 10, len(x))
    return lambda: model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0)


def rows() -> Iterator[Row]:
    for case in CASES:
        times = harness.interleave({"on": epoch(case, True), "off": epoch(case, False)}, 21)
        yield Row(f"`fit`, {case}: `like_one_device` on / off", times["on"], times["off"])
