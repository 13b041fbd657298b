"""Which Keras steps are taken to be written for replicas. Those are never scaled twice."""

import warnings

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.support import mirrored
from tests.training.programs import descend
from tests.training.twins import (
    assert_fit_alike,
    assert_same_weights,
    compiled,
    dense,
    fit,
    no_warnings,
    rows,
    twins,
)

pytestmark = no_warnings
X, Y = rows(8, 4), rows(8, 1, seed=1)


def with_step(loss_of, batch_size=None):
    """Makes a model whose step has the loss `loss_of(model, errors, replicas)`."""

    def make():
        kept = tf.distribute.get_strategy().num_replicas_in_sync

        class Model(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = loss_of(self, tf.square(self(data[0]) - data[1]), kept)
                descend(self, tape, loss)
                return {"loss": loss}

        inputs = keras.Input((4,), batch_size=batch_size and batch_size // kept)
        return compiled(Model([inputs, layers.Dense(1, kernel_regularizer="l2")]))

    return make


def train(make, replicas=4, **options):
    """Checks the weights against one device's. Returns the route, and what was said about it."""
    strategy = mirrored(replicas, **options)
    alone, many = twins(make, strategy)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8, drop_remainder=True)
    fit(alone, data, batch_size=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(many, data, batch_size=None)
    assert_same_weights(many, alone)
    said = [str(x.message) for x in caught if "written for" in str(x.message)]
    return strategy.tracing_report().runs[-1].partitioned, said


def averaged(model, errors, kept):
    penalty = tf.nn.scale_regularization_loss(sum(model.losses))
    return tf.nn.compute_average_loss(errors, global_batch_size=8) + penalty


def asks_the_strategy(model, errors, kept):
    return tf.reduce_mean(errors) / model.distribute_strategy.num_replicas_in_sync


def asks_the_context(model, errors, kept):
    count = tf.distribute.get_replica_context().all_reduce("SUM", tf.size(errors, tf.int64))
    return tf.reduce_sum(errors) / tf.cast(count, tf.float32)


def divides(model, errors, kept):
    return (tf.reduce_mean(errors) + sum(model.losses)) / kept


def multiplies(model, errors, kept):
    return tf.reduce_mean(errors) * (1 / kept)


@pytest.mark.parametrize("loss_of", [averaged, asks_the_strategy, asks_the_context])
def test_a_step_that_asks_runs_on_each_replica_without_a_warning(loss_of):
    assert train(with_step(loss_of)) == (False, [])


@pytest.mark.parametrize("loss_of", [divides, multiplies])
def test_a_step_that_scales_by_a_kept_count_gets_one_warning(loss_of):
    is_partitioned, (warning,) = train(with_step(loss_of))
    assert not is_partitioned
    assert "divides its loss by 4 (test_routes.py:" in warning
    assert "step_written_for" in warning


def test_the_switch_settles_it_either_way():
    assert train(with_step(divides), step_written_for="replicas") == (False, [])
    quartered = with_step(lambda model, errors, kept: tf.reduce_mean(errors) / 4)
    assert train(quartered, step_written_for="one_device") == (True, [])


@pytest.mark.parametrize("loss_of", [averaged, divides])
def test_a_step_that_is_built_for_one_share_may_scale_too(loss_of):
    assert train(with_step(loss_of, batch_size=8)) == (False, [])


@pytest.mark.parametrize(
    ("loss_of", "replicas"),
    [
        (lambda model, errors, kept: tf.reduce_mean(errors) + 0.25 * tf.reduce_max(errors), 4),
        (lambda model, errors, kept: 0.5 * tf.reduce_mean(errors), 2),
        (lambda model, errors, kept: (tf.reduce_mean(errors) + tf.reduce_max(errors)) / 2, 2),
    ],
    ids=["a weighted term", "a half", "the mean of two losses"],
)
def test_a_weight_is_not_taken_for_scaling(loss_of, replicas):
    assert train(with_step(loss_of), replicas) == (True, [])


def test_a_compiled_weight_is_not_taken_for_scaling():
    assert train(lambda: compiled(dense(), loss_weights=[0.25])) == (True, [])


def test_a_step_that_scales_only_its_logs_weighs_uneven_shares():
    class Aware(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            descend(self, tape, loss)
            return {"total": loss * self.distribute_strategy.num_replicas_in_sync}

    assert_fit_alike(lambda: compiled(dense(cls=Aware)), X, Y, epochs=1)


def test_a_compute_loss_that_scales():
    class Scales(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            count = self.distribute_strategy.num_replicas_in_sync
            penalty = ops.sum(ops.square(self.weights[0])) / count
            return tf.nn.compute_average_loss(ops.abs(y - y_pred), global_batch_size=6) + penalty

    assert_fit_alike(lambda: compiled(dense(cls=Scales)), X, Y, epochs=1)


def test_keras_own_step_logs_one_devices_numbers_on_each_replica_too():
    def make():
        inputs = keras.Input((4,))
        x = layers.Dense(3, activity_regularizer="l2")(inputs)
        model = keras.Model(inputs, [layers.Dense(1, "sigmoid", name=name)(x) for name in "ab"])
        return compiled(model, ["mse", keras.losses.Dice()], metrics=[["mae"], []])

    strategy = mirrored(3, step_written_for="replicas")
    assert_fit_alike(make, X, [Y, abs(Y)], strategy=strategy, epochs=1)
