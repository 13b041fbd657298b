"""From `scope()` to the end of the first step of `fit`, in fresh processes, with AdamW."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness, models
from benchmarks.harness import Row

ROWS = 32
MODELS: dict[str, Callable[[], keras.Model]] = {
    "transformer": functools.partial(models.transformer, blocks=4, width=64),
    "encoder": models.encoder,
    "perceptron": models.perceptron,
}
STRATEGIES = {"TensorFlow": tf.distribute.MirroredStrategy, "ours": shared_vars.MirroredStrategy}


def first_step(strategy: tf.distribute.Strategy, name: str) -> tuple[keras.Model, Any]:
    """Builds a model and fits it to one batch. Returns both."""
    with strategy.scope():
        model = MODELS[name]()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(), loss)
    batch = np.ones((ROWS, *model.input_shape[1:]), model.inputs[0].dtype), np.ones(ROWS, "int32")
    model.fit(*batch, batch_size=ROWS, verbose=0)
    return model, batch


def start_up(side: str) -> float:
    """The seconds for a side such as "ours transformer 8"."""
    strategy_name, name, replicas = side.split()
    shared_vars.split_cpu(int(replicas))
    strategy = STRATEGIES[strategy_name]([f"CPU:{index}" for index in range(int(replicas))])
    start = time.perf_counter()
    first_step(strategy, name)
    return time.perf_counter() - start


def rows() -> Iterator[Row]:
    cases = {
        "Transformer, 8 replicas: TensorFlow's over ours": (
            "TensorFlow transformer 8",
            "ours transformer 8",
        ),
        "Transformer, ours: 16 replicas over 2": ("ours transformer 16", "ours transformer 2"),
        "Encoder, 4 replicas: TensorFlow's over ours": ("TensorFlow encoder 4", "ours encoder 4"),
    }
    sides = dict.fromkeys(side for pair in cases.values() for side in pair)
    seconds = harness.alternate(start_up, sides, rounds=2)
    for case, (top, bottom) in cases.items():
        yield Row(case, seconds[top], seconds[bottom])
