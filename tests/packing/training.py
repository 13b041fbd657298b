"""A tiny model and a training loop, to run a packed optimizer beside its plain twin."""

import collections
import functools

import keras
import numpy as np
import tensorflow as tf

from shared_vars import packed
from tests.support import mirrored

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 3)).astype("float32")
Y = RANDOM.normal(size=(8, 2)).astype("float32")


@functools.cache
def strategy(kind):
    """A shared strategy: ours on `kind` replicas, or one of TensorFlow's by name.

    Ours packs only when asked to, so that a plain optimizer can be run beside a packed one.
    """
    if isinstance(kind, tf.distribute.Strategy):
        return kind
    if kind is None:
        return tf.distribute.get_strategy()
    if kind == "one device":
        return tf.distribute.OneDeviceStrategy("CPU:1")
    if kind == "central":
        return tf.distribute.experimental.CentralStorageStrategy(["CPU:1", "CPU:2"], "CPU:0")
    if kind == "stock":
        return tf.distribute.MirroredStrategy(
            ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
        )
    return mirrored(kind, pack=False)


def plain(optimizer):
    return optimizer


def make_model(dtype=None, **first_layer):
    """Four variables, with the same values every time."""
    seeded = keras.initializers.GlorotUniform(seed=1)
    inputs = keras.Input((3,))
    hidden = keras.layers.Dense(
        4, "tanh", kernel_initializer=seeded, dtype=dtype, name="a", **first_layer
    )(inputs)
    outputs = keras.layers.Dense(2, kernel_initializer=seeded, dtype=dtype, name="b")(hidden)
    return keras.Model(inputs, outputs)


class Run:
    """A model and its optimizer in a custom loop. Each replica sees other examples."""

    def __init__(self, make_optimizer, wrap=packed, on=None, model=make_model, build=True):
        self.strategy = strategy(on)
        with self.strategy.scope():
            self.model = model()
            self.optimizer = wrap(make_optimizer())
            if build:
                self.optimizer.build(self.model.trainable_variables)
        self.step = self.make_step()

    def make_step(self, edit=list, compile=tf.function, nest=None):
        """`edit` may change the list of (gradient, variable), and `nest` may wrap the update."""

        def replica():
            context = tf.distribute.get_replica_context()
            shard = [context.num_replicas_in_sync, -1]
            x, y = (
                tf.reshape(data, [*shard, data.shape[1]])[context.replica_id_in_sync_group]
                for data in (X, Y)
            )
            with tf.GradientTape() as tape:
                error = tf.cast(self.model(x), "float32") - y
                loss = self.optimizer.scale_loss(tf.reduce_sum(error**2) / len(X))
            variables = self.model.trainable_variables
            pairs = edit(zip(tape.gradient(loss, variables), variables))

            def update():
                self.optimizer.apply_gradients(pairs)

            update() if nest is None else nest(update)

        quick = tf.autograph.experimental.do_not_convert
        return compile(quick(lambda: self.strategy.run(quick(replica))))

    def train(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def state(self):
        return state(self.model, self.optimizer)

    def ops(self):
        graph = self.step.get_concrete_function().graph
        return collections.Counter(op.type for op in graph.get_operations())


def twins(make_optimizer, wrap=packed, **options):
    """A packed run and a plain one."""
    return Run(make_optimizer, wrap, **options), Run(make_optimizer, plain, **options)


def state(model, optimizer=None):
    """The weights, then the optimizer's variables."""
    variables = [*model.weights, *(optimizer or model.optimizer).variables]
    return [np.array(variable.numpy()) for variable in variables]


def assert_close(actual, expected, tolerance=2e-5):
    assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
    for a, e in zip(actual, expected):
        np.testing.assert_allclose(
            a.astype("float64"), e.astype("float64"), tolerance, tolerance / 10, equal_nan=False
        )


def assert_same(actual, expected):
    assert_close(actual, expected, tolerance=0)


def buckets(optimizer):
    return [list(bucket.variables) for bucket in optimizer.report().buckets]


def reasons(optimizer):
    return {skip.variable: skip.reason for skip in optimizer.report().skipped}


ONE_BUCKET = [["a/kernel", "a/bias", "b/kernel", "b/bias"]]
