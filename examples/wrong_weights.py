"""One program under TensorFlow's MirroredStrategy and under ours.

The backbone is built on its first call, so only the first replica creates its variables. When the
second replica then asks for the head's kernel, TensorFlow hands it the backbone's.
"""

from __future__ import annotations

import common
import keras
import tensorflow as tf
from absl import app, flags

import shared_vars

_BACKBONE = flags.DEFINE_float("backbone", 10.0, "The backbone's one weight.")
_HEAD = flags.DEFINE_float("head", 2.0, "The head's one weight.")


def multiply_by(weight: float, name: str) -> keras.Layer:
    return keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(weight), name=name)


def outputs(strategy: tf.distribute.Strategy) -> list[float]:
    with strategy.scope():
        backbone = multiply_by(_BACKBONE.value, "backbone")

    def step() -> tf.Tensor:
        features = backbone(tf.ones([1, 1]))
        return multiply_by(_HEAD.value, "head")(features)[0, 0]

    return [float(x) for x in strategy.experimental_local_results(strategy.run(step))]


def main(_: list[str]) -> None:
    devices = common.devices()
    ours = shared_vars.MirroredStrategy(devices)
    print("Right answer:", [_BACKBONE.value * _HEAD.value] * len(devices))
    print("TensorFlow:  ", outputs(tf.distribute.MirroredStrategy(devices)))
    print("shared_vars: ", outputs(ours))
    print(f"\n{ours.sharing_report()}")


if __name__ == "__main__":
    app.run(main)
