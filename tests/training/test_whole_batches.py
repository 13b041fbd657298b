"""The `*_on_batch` methods, which hand every replica the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support import mirrored
from tests.training.twins import (
    CLOSE,
    assert_same_logs,
    assert_same_weights,
    compiled,
    dense,
    no_warnings,
    rows,
    twins,
)

pytestmark = no_warnings


def summing(model, **options):
    """A sum and a count would both show a row that was used twice."""
    count = keras.metrics.TruePositives(name="count", thresholds=0.0)
    return compiled(model, keras.losses.MeanSquaredError("sum"), metrics=[count], **options)


def on_batch(model, x, y):
    logs = model.train_on_batch(x, y, return_dict=True)
    logs.update({f"test {k}": v for k, v in model.test_on_batch(x, y, return_dict=True).items()})
    return {**logs, "outputs": model.predict_on_batch(x)}


def assert_alike(make, *batches, **options):
    alone, many = twins(make, mirrored(3, **options))
    for x, y in batches:
        assert_same_logs(on_batch(many, x, y), on_batch(alone, x, y))
    assert_same_weights(many, alone)


@pytest.mark.gpu_subset
@pytest.mark.parametrize(("eager", "kind"), [(False, None), (True, None), (False, "replicas")])
def test_each_row_counts_and_comes_back_once(eager, kind):
    batches = [(rows(count, 4), np.ones((count, 1), "float32")) for count in (6, 3 if kind else 2)]
    assert_alike(lambda: summing(dense(), run_eagerly=eager), *batches, step_written_for=kind)


def test_a_stateful_model():
    def make():
        stateful = layers.SimpleRNN(1, stateful=True, dropout=0.5, seed=1)
        return summing(keras.Sequential([keras.Input(batch_shape=(4, 3, 2)), stateful]))

    assert_alike(make, *[(rows(4, 3, 2), np.ones((4, 1), "float32"))] * 2)


@pytest.mark.parametrize("kind", [None, "replicas"])
def test_sparse_rows(kind):
    def make():
        return summing(keras.Sequential([keras.Input((4,), sparse=True), layers.Dense(1)]))

    count = 6 if kind else 5  # Under TensorFlow's rules, uneven shares weigh rows unequally.
    x = tf.sparse.from_dense(np.maximum(rows(count, 4), 0))
    assert_alike(make, (x, np.ones((count, 1), "float32")), step_written_for=kind)


def test_inputs_that_do_not_all_have_rows():
    class Scaled(keras.Model):
        def call(self, inputs):
            return inputs[0] * inputs[1]

    _, many = twins(Scaled)
    x, scales = rows(5, 4), rows(4, seed=1)
    np.testing.assert_allclose(many.predict_on_batch([x, scales]), x * scales, **CLOSE)
