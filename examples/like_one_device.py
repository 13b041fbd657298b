"""Trains one model three times: on one device, under TensorFlow's strategy and under ours.

The optimizer clips its gradients, and the last batch of each epoch is short.

    python examples/like_one_device.py --replicas=4 --plot=loss.png
"""

from __future__ import annotations

from collections.abc import Sequence

import common
import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

_EPOCHS = flags.DEFINE_integer("epochs", 12, "Passes over the data.", lower_bound=1)
_PLOT = flags.DEFINE_string("plot", None, "Where to save a plot of the loss. Needs matplotlib.")

BATCH_SIZE = 32
ROWS = 44 * BATCH_SIZE + 2  # Two rows are left over for the last batch.


def train(strategy: tf.distribute.Strategy, x: np.ndarray, y: np.ndarray) -> list[float]:
    """The loss of each epoch. Every run starts from the same weights and sees the same batches."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        hidden = keras.layers.Dense(64, "tanh")
        model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10)])
        model.compile(
            keras.optimizers.SGD(0.1, global_clipnorm=0.25),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )
    history = model.fit(x, y, BATCH_SIZE, _EPOCHS.value, shuffle=False, verbose=0)
    return history.history["loss"]


def main(_: Sequence[str]) -> None:
    (x, y), _held_out = common.digits()
    title = "Digits on {} replicas, with clipping and a short last batch"
    common.compare(lambda strategy: train(strategy, x[:ROWS], y[:ROWS]), title, _PLOT.value)


if __name__ == "__main__":
    app.run(main)
