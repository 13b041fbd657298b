"""Loops around `strategy.run` give TensorFlow's numbers. The last batch leaves a replica empty."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses

from tests.support import devices, mirrored
from tests.training.programs import Penalties, Running, contrastive, descend
from tests.training.twins import CLOSE, compiled, dense, no_warnings, rows, twins

pytestmark = no_warnings
X, Y = rows(8, 4), abs(rows(8, 2, seed=1))


def count():
    return tf.distribute.get_strategy().num_replicas_in_sync


def squares(y, y_pred):
    return tf.reduce_sum(tf.square(y - y_pred), 1)


def dice_in_a_cond(model, y, y_pred):
    return tf.cond(tf.size(y) > 0, lambda: losses.Dice()(y, tf.sigmoid(y_pred)), lambda: 0.0)


LOSSES = {
    "compute_loss": lambda model, y, y_pred: model.compute_loss(y=y, y_pred=y_pred),
    "average": lambda _, y, y_pred: tf.nn.compute_average_loss(squares(y, y_pred), None, 6),
    "unscaled": lambda _, y, y_pred: tf.reduce_sum(squares(y, y_pred)),
    "after the count": lambda _, y, y_pred: (count() > 0) * losses.Huber()(y, y_pred),
    "in a cond": dice_in_a_cond,
}


def trained(strategy, make, loss_of, traced=True, batch_size=6):
    """The loss of each batch, and then the weights."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = make()
        model.optimizer.build(model.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(model, y, model(x, training=True))
        descend(model, tape, loss)
        return loss

    def run(batch):
        return strategy.reduce("SUM", strategy.run(step, batch), axis=None)

    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(batch_size)
    batches = strategy.experimental_distribute_dataset(batches)
    run = tf.function(run, input_signature=[batches.element_spec]) if traced else run
    return [[float(run(batch)) for batch in batches], *model.get_weights()]


def assert_like_tensorflow(*arguments, **options):
    # TensorFlow's strategies in one process would share collective keys.
    stock = tf.distribute.MirroredStrategy(devices(3), tf.distribute.ReductionToOneDevice())
    ours, theirs = (trained(x, *arguments, **options) for x in (mirrored(3), stock))
    for got, expected in zip(ours, theirs):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(got, expected, **CLOSE)


@pytest.mark.gpu_subset
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.quick] * (x == "average")) for x in LOSSES]
)
def test_a_loss_is_left_as_tensorflow_computes_it(name):
    assert_like_tensorflow(lambda: compiled(dense(outputs=2)), LOSSES[name])


@pytest.mark.parametrize("traced", [True, False])
def test_so_are_penalties_state_and_losses_that_span_rows(traced):
    def make():
        return compiled(dense(Penalties(), Running("none"), outputs=2), contrastive)

    assert_like_tensorflow(make, LOSSES["compute_loss"], traced, batch_size=8)


def test_a_gradient_is_clipped_after_the_sum():
    def make():
        model = dense(outputs=2)
        model.compile(keras.optimizers.SGD(0.5, global_clipnorm=0.1))
        return model

    strategies = mirrored(3), tf.distribute.get_strategy()
    for ours, alone in zip(*(trained(x, make, LOSSES["average"]) for x in strategies)):
        np.testing.assert_allclose(ours, alone, **CLOSE)


def test_batch_normalization_can_take_the_whole_batchs_moments():
    def make():
        return compiled(dense(layers.BatchNormalization(epsilon=0.1), outputs=2))

    strategies = mirrored(3, sync_batch_norm=True), tf.distribute.get_strategy()
    for ours, alone in zip(*(trained(x, make, LOSSES["average"]) for x in strategies)):
        np.testing.assert_allclose(ours, alone, **CLOSE)


def test_a_models_own_step_is_partitioned_in_run_too():
    strategy = mirrored(3)
    alone, many = twins(lambda: compiled(dense(outputs=2), contrastive), strategy)
    (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors((X, Y)))
    logs = tf.function(lambda batch: strategy.run(many.train_step, (batch,)))(batch)
    loss = strategy.reduce("MEAN", logs["loss"], axis=None)
    np.testing.assert_allclose(loss, alone.train_on_batch(X, Y), **CLOSE)
    np.testing.assert_allclose(many.get_weights()[0], alone.get_weights()[0], **CLOSE)
