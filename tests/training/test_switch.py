"""`like_one_device=False` gives TensorFlow's own numbers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.support import devices, mirrored
from tests.training.twins import assert_fit_alike, compiled, dense, rows

X, Y = rows(7, 4), rows(7, 1, seed=1)


def stock():
    # TensorFlow's strategies in one process would share collective keys.
    return tf.distribute.MirroredStrategy(devices(2), tf.distribute.ReductionToOneDevice())


def train(strategy, library):
    library.utils.set_random_seed(0)
    layers = library.layers
    with strategy.scope():
        first = layers.Dense(3, activity_regularizer="l2")
        middle = [layers.BatchNormalization(), *([layers.Dropout(0.5)] if library is keras else [])]
        model = library.Sequential([library.Input((4,)), first, *middle, layers.Dense(1)])
        model.compile("sgd", "mse")
    history = model.fit(X, Y, batch_size=4, shuffle=False, verbose=0).history
    return history, [x.tolist() for x in model.get_weights()]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_the_switch_gives_tensorflows_numbers_bit_for_bit(library):
    assert train(mirrored(2, like_one_device=False), library) == train(stock(), library)


def test_batch_normalization_can_be_synchronized_without_the_other_corrections():
    strategy = mirrored(2, like_one_device=False, sync_batch_norm=True)
    _, many = assert_fit_alike(
        lambda: compiled(dense(keras.layers.BatchNormalization())), X[:6], Y[:6], strategy=strategy
    )
    assert not np.allclose(many.layers[1].moving_mean.numpy(), 0)
