"""Trains a digit classifier with a custom loop on several devices."""

from __future__ import annotations

import common
import keras
import tensorflow as tf
from absl import app, flags

import shared_vars

_EPOCHS = flags.DEFINE_integer("epochs", 15, "Passes over the data.", lower_bound=1)
_MERGE = flags.DEFINE_enum("merge", "auto", ["auto", "all", "off"], "What to merge.")
BATCH = 48


def main(_: list[str]) -> None:
    strategy = shared_vars.MirroredStrategy(common.devices(), merge=_MERGE.value)
    training, (test_pixels, test_labels) = common.digits()
    keras.utils.set_random_seed(0)
    rows = tf.data.Dataset.from_tensor_slices(training).shuffle(len(training[0]))
    batches = strategy.experimental_distribute_dataset(rows.batch(BATCH))

    with strategy.scope():
        hidden = [keras.layers.Dense(96, "relu") for _ in range(3)]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])
        optimizer = keras.optimizers.Adam(0.002)

    @strategy.partition  # In place of tf.function. The step is written as for one device.
    def step(pixels: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(pixels))
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    print(shared_vars.check_step(step, *next(iter(batches))), end="\n\n")
    print(strategy.tracing_report(), end="\n\n")
    for epoch in range(1, _EPOCHS.value + 1):
        losses = [step(*batch) for batch in batches]
        print(f"Epoch {epoch}: loss {tf.reduce_mean(losses):.4f}", flush=True)
    predicted = model(test_pixels).numpy().argmax(1)
    print(f"Held-out accuracy: {(predicted == test_labels).mean():.1%}")


if __name__ == "__main__":
    app.run(main)
