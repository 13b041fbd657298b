"""A small model with a table and a dense weight, whose sizes do not divide by three devices."""

import functools

import keras
import numpy as np
import tensorflow as tf

from tests.support import mirrored

RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(0, 29, (8, 2)).astype("int32")
TARGETS = RANDOM.normal(size=(8, 17)).astype("float32")
ONE_DEVICE = tf.distribute.get_strategy()


@functools.cache
def sharded(replicas=3):
    return mirrored(replicas, shard=True)


def make_model(strategy, optimizer=None, dtype=None, **dense):
    """The table is cut by rows, and the kernel by columns. The bias is too small."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        ids = keras.Input((2,), dtype="int32")
        rows = keras.layers.Embedding(29, 2, name="table", dtype=dtype)(ids)
        flat = keras.layers.Flatten()(rows)
        model = keras.Model(ids, keras.layers.Dense(17, name="out", dtype=dtype, **dense)(flat))
        if optimizer is not None:
            model.compile(optimizer(), "mse", jit_compile=False)
            model.optimizer.build(model.trainable_variables)
    return model


def fit(model):
    """The last batch leaves a replica without rows."""
    return model.fit(IDS, TARGETS, batch_size=6, epochs=2, shuffle=False, verbose=0).history["loss"]


def state(model):
    optimizer = getattr(model, "optimizer", None)
    return [x.numpy() for x in (*model.weights, *(optimizer.variables if optimizer else ()))]


def assert_close(actual, expected, tolerance=1e-4):
    assert [np.shape(x) for x in actual] == [np.shape(x) for x in expected]
    for a, e in zip(actual, expected):
        np.testing.assert_allclose(a, e, tolerance, tolerance / 100, equal_nan=False)
