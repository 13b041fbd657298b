"""Trains a contrastive model on one device, under TensorFlow's strategy and under ours.

Each digit is seen twice, with other noise, and must be told from every other digit of its batch. So
the loss relates all rows, and a replica that sees only its own solves an easier task.

    python examples/contrastive.py --replicas=4 --plot=docs/contrastive.png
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

BATCH_SIZE = 96
TEMPERATURE = 0.2


class Contrastive(keras.Model):
    """Its step is written for one device."""

    def __init__(self) -> None:
        super().__init__()
        layers = keras.layers
        self.encoder = keras.Sequential(
            [
                keras.Input((64,)),
                layers.Dropout(0.2),
                layers.GaussianNoise(0.1),
                layers.Dense(64, "tanh"),
                layers.Dense(16),
                layers.UnitNormalization(),
            ]
        )
        self.tracker = keras.metrics.Mean("loss")

    def call(self, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self.encoder(pixels, training=training)

    def train_step(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            first, second = self(pixels, training=True), self(pixels, training=True)
            scores = tf.matmul(first, second, transpose_b=True) / TEMPERATURE
            partners = tf.range(tf.shape(pixels)[0])
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(partners, scores))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


def train(strategy: tf.distribute.Strategy, pixels: np.ndarray) -> list[float]:
    """The loss of each epoch. Every run starts from the same weights and sees the same batches."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = Contrastive()
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9))
    history = model.fit(pixels, None, BATCH_SIZE, _EPOCHS.value, shuffle=False, verbose=0)
    return history.history["loss"]


def main(_: Sequence[str]) -> None:
    (pixels, _labels), _held_out = common.digits()
    title = "A contrastive model of digits on {} replicas"
    common.compare(lambda strategy: train(strategy, pixels), title, _PLOT.value)


if __name__ == "__main__":
    app.run(main)
