"""Hand-made towers: one model per device, all on the first device's variables."""

from __future__ import annotations

import common
import keras
import tensorflow as tf
from absl import app, flags

import shared_vars

_STEPS = flags.DEFINE_integer("steps", 200, "Steps over the whole training set.", lower_bound=1)


def build_model() -> keras.Model:
    layers = [keras.layers.Dense(96, "relu"), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((64,)), *layers])


def main(_: list[str]) -> None:
    devices = common.devices()
    (pixels, labels), (test_pixels, test_labels) = common.digits()
    keras.utils.set_random_seed(0)

    store, towers = shared_vars.VariableStore(), []
    for index, device in enumerate(devices):
        with tf.device(device), tf.variable_creator_scope(shared_vars.make_fn(store, index)):
            towers.append(build_model())
    print(store.report(), end="\n\n")
    weights, optimizer = towers[0].trainable_variables, keras.optimizers.Adam(0.01)

    @shared_vars.function
    def step(pixels: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        losses = []
        with tf.GradientTape() as tape:
            for index, (device, tower) in enumerate(zip(devices, towers)):
                mine = slice(index, None, len(devices))
                with tf.device(device):
                    logits = tower(pixels[mine])
                    losses.append(
                        tf.nn.sparse_softmax_cross_entropy_with_logits(labels[mine], logits)
                    )
            loss = tf.reduce_mean(tf.concat(losses, 0))
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    for number in range(1, _STEPS.value + 1):
        loss = step(pixels, labels)
        if number % 20 == 0:
            print(f"Step {number}: loss {loss:.4f}", flush=True)
    # Only the first tower's variables were updated. The last tower has the same ones.
    predicted = towers[-1](test_pixels).numpy().argmax(1)
    print(f"Held-out accuracy: {(predicted == test_labels).mean():.1%}")


if __name__ == "__main__":
    app.run(main)
