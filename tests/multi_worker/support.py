"""A small training job that runs the same way on a cluster and in one process."""

import contextlib
import socket

import keras
import numpy as np
import tensorflow as tf

BATCH = 8


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [f"127.0.0.1:{stack.enter_context(server).getsockname()[1]}" for server in servers]


def error_of(call):
    """The type's name and the message of what `call` raises, or None."""
    try:
        call()
    except Exception as error:
        return type(error).__name__, str(error)
    return None


def data(rows, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype("float32")
    return x, np.sin(x.sum(axis=1, keepdims=True))


def make_model(seed, library=keras):
    """Workers pass their rank as the seed: they must all start from the chief's weights."""
    layers = [
        library.layers.Dense(
            width, "tanh", kernel_initializer=library.initializers.GlorotUniform(10 * seed + width)
        )
        for width in (6, 5, 1)
    ]
    return library.Sequential([library.Input((4,)), *layers])


class Job:
    """A custom loop whose batch depends on the step alone."""

    def __init__(self, strategy, seed=0, wrap=lambda optimizer: optimizer):
        self.strategy = strategy
        with strategy.scope():
            self.model = make_model(seed)
            self.optimizer = wrap(keras.optimizers.Adam(0.05))
            self.optimizer.build(self.model.trainable_variables)
        self.retrace()

    def retrace(self):
        self.step = tf.function(self._step, autograph=False)

    def _step(self, x, y):
        def replica():
            context = tf.distribute.get_replica_context()
            share = slice(context.replica_id_in_sync_group, None, context.num_replicas_in_sync)
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((self.model(x[share]) - y[share]) ** 2) / BATCH
            weights = self.model.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return loss

        return self.strategy.reduce("SUM", self.strategy.run(replica), axis=None)

    def train(self, steps):
        for step in steps:
            self.step(*data(BATCH, step))
        return self.model.get_weights()


def assert_close(actual, expected):
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def assert_equal(actual, expected):
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected):
        np.testing.assert_array_equal(a, b)
