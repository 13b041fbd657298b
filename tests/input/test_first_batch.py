"""Keras builds a model from any first batch that one device accepts."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import mirrored

ROWS = np.arange(20, dtype="float32").reshape(5, 4) % 3


class Summed(keras.Model):
    """Adds up the features that `densify` finds in a batch."""

    def __init__(self, densify):
        super().__init__()
        self.densify = densify
        self.dense = keras.layers.Dense(1, kernel_initializer="ones")

    def call(self, x):
        return self.dense(self.densify(x))


def numbers(text):
    return tf.strings.to_number(text)


KINDS = {
    "dense": (tf.constant, tf.identity),
    "bool": (lambda x: tf.constant(x > 0), lambda x: tf.cast(x, "float32") * 2),
    "string": (tf.strings.as_string, numbers),
    "ragged": (
        lambda x: tf.RaggedTensor.from_tensor(x, padding=0),
        lambda x: x.to_tensor(shape=[None, 4]),
    ),
    "sparse": (tf.sparse.from_dense, lambda x: tf.reshape(tf.sparse.to_dense(x), [-1, 4])),
}


@pytest.mark.gpu_subset
@pytest.mark.parametrize(
    "kind, built, rows, replicas",
    [
        pytest.param("dense", True, 1, 2, marks=pytest.mark.quick),
        ("dense", False, 5, 2),
        ("bool", False, 3, 2),
        ("string", False, 3, 2),
        ("ragged", False, 3, 2),
        ("ragged", True, 3, 1),
        ("sparse", False, 3, 2),
    ],
)
@pytest.mark.parametrize("builds_early", [False, True])
def test_any_first_batch(kind, built, rows, replicas, builds_early):
    encode, densify = KINDS[kind]
    x = encode(ROWS[:rows])
    expected = np.sum(densify(x), axis=1, keepdims=True)
    data = tf.data.Dataset.from_tensor_slices((x, expected + 2)).batch(8)
    with mirrored(replicas, like_one_device=not builds_early).scope():
        model = Summed(densify)
        if built:
            model(x)
        model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae"])
    assert model.fit(data, shuffle=False, verbose=0).history["mae"] == [2.0]
    np.testing.assert_array_equal(model.predict(data, verbose=0), expected)


def test_shares_padded_to_different_lengths():
    def shares(_):
        return tf.data.Dataset.range(1, 5).map(lambda n: (tf.ones([2, n, 4]), tf.zeros([2, 1])))

    strategy = mirrored(step_written_for="replicas")
    with strategy.scope():
        model = Summed(lambda x: tf.reduce_mean(x, axis=1))
        model.compile("sgd", "mse")
    assert model.evaluate(strategy.distribute_datasets_from_function(shares), verbose=0) == 16


@pytest.mark.skipif(
    not hasattr(keras.Model, "_autoconvert_optionals"), reason="this Keras takes no None as data"
)
def test_an_optional_input_that_is_none():
    with mirrored().scope():
        model = Summed(lambda x: x["given"] if x["optional"] is None else x["optional"])
        model.compile("sgd", "mae", metrics=["mae"])
    x = {"given": ROWS, "optional": None}
    for data in [(x, np.zeros(5)), (((x, np.zeros(5)) for _ in range(2)),)]:
        assert model.evaluate(*data, verbose=0)[1] == pytest.approx(ROWS.sum(1).mean())


@pytest.mark.parametrize("builds_early", [False, True])
def test_a_generator_loses_no_batch(builds_early):
    batches = ((np.full((2, 4), step, "float32"), np.zeros((2, 1))) for step in range(12))
    with mirrored(like_one_device=not builds_early).scope():
        model = Summed(tf.identity)
        model.compile(keras.optimizers.SGD(0.0), "mae")
    assert model.fit(batches, shuffle=False, verbose=0).history["loss"] == [4 * 5.5]
    assert model.optimizer.iterations.numpy() == 12


def test_a_users_own_mean_is_the_mean():
    strategy = mirrored()
    data = tf.data.Dataset.from_tensor_slices([1.0, 2.0, 5.0, 8.0]).batch(4)
    batch = next(iter(strategy.experimental_distribute_dataset(data)))
    assert strategy.reduce("MEAN", batch, axis=None).numpy().tolist() == [3, 5]
