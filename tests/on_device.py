"""Trains on two devices of one type in every mode, and compares with TensorFlow's strategy.

It is a program of its own, since the other tests hide the GPUs: python -m tests.on_device GPU
"""

import sys

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from tests.support import MODES, executed_nodes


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

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones([2, 3])) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    replica_step = tf.function(step, jit_compile=True) if jit_compile else step
    traced = tf.function(lambda: strategy.run(replica_step))
    nodes = executed_nodes(lambda: [traced() for _ in range(3)])
    return model.get_weights(), len({n.device for n in nodes if n.op == "_ReadVariablesOp"})


def main(device_type):
    devices = two_devices(device_type)
    stock = tf.distribute.MirroredStrategy(devices)
    expected, _ = train(stock)
    for merge in MODES:
        weights, reading = train(shared_vars.MirroredStrategy(devices, merge=merge))
        np.testing.assert_equal(weights, expected)
        print(merge, reading)
    # XLA compiles a replica's reductions only on separate, physical GPUs.
    if device_type == "GPU" and len(tf.config.list_physical_devices("GPU")) > 1:
        weights, _ = train(shared_vars.MirroredStrategy(devices), jit_compile=True)
        np.testing.assert_equal(weights, train(stock, jit_compile=True)[0])


if __name__ == "__main__":
    main(sys.argv[1])
