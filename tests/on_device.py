"""Trains on two devices of one type in every mode, and compares with TensorFlow's strategy.

It is a program of its own, since the other tests hide the GPUs: python -m tests.on_device GPU
"""

import functools
import sys

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from tests.multi_worker.support import assert_close
from tests.support import EMULATED, MODES, executed_nodes


def two_devices(device_type):
    physical = tf.config.list_physical_devices(device_type)
    if len(physical) == 1:
        part = tf.config.LogicalDeviceConfiguration(512 if device_type == "GPU" else None)
        tf.config.set_logical_device_configuration(physical[0], [part] * 2)
    return [f"{device_type}:{index}" for index in range(2)]


def train(strategy, jit_compile=False):
    """The weights after three steps, and how many devices ran a merged read."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(1)])
        optimizer = keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)

    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones([2, 3])) ** 2)
        return tape.gradient(loss, model.trainable_variables)

    # Keras's optimizers reach `merge_call`, which TensorFlow's strategy cannot compile.
    compute = tf.function(gradients, jit_compile=True) if jit_compile else gradients
    traced = tf.function(
        lambda: strategy.run(lambda: optimizer.apply(compute(), model.trainable_variables))
    )
    nodes = executed_nodes(lambda: [traced() for _ in range(3)])
    return model.get_weights(), len({n.device for n in nodes if n.op == "_ReadVariablesOp"})


def main(device_type):
    devices = two_devices(device_type)
    expected, _ = train(tf.distribute.MirroredStrategy(devices))
    ours = functools.partial(shared_vars.MirroredStrategy, devices, like_one_device=False)
    for merge in MODES:
        weights, reading = train(ours(merge=merge))
        np.testing.assert_equal(weights, expected)
        print(merge, reading)
    assert_close(train(shared_vars.MirroredStrategy(devices))[0], expected)
    if not (EMULATED and device_type == "GPU"):
        assert_close(train(ours(), jit_compile=True)[0], expected)


if __name__ == "__main__":
    main(sys.argv[1])
