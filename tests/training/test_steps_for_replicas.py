"""Keras steps that know of replicas: those that ask, and those that `step_written_for` is for."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops

from tests.support import mirrored
from tests.training.programs import descend
from tests.training.twins import (
    CLOSE,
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


def with_step(loss_of):
    """Makes a model whose step has the loss `loss_of(model, errors, replicas)`."""

    def make():
        kept = tf.distribute.get_strategy().num_replicas_in_sync

        class Model(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = loss_of(self, tf.square(self(data[0]) - data[1]), kept)
                descend(self, tape, loss)
                return {"loss": loss}

        inputs = keras.Input((4,))
        return compiled(Model([inputs, layers.Dense(1, kernel_regularizer="l2")]))

    return make


def train(make, replicas=4, **options):
    """Checks the weights against one device's, and says whether the step was partitioned."""
    strategy = mirrored(replicas, **options)
    alone, many = twins(make, strategy)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8, drop_remainder=True)
    fit(alone, data, batch_size=None)
    fit(many, data, batch_size=None)
    assert_same_weights(many, alone)
    return strategy.tracing_report().runs[-1].partitioned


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


def gathers_and_merges(model, errors, kept):
    context = tf.distribute.get_replica_context()
    everyones = context.all_gather(errors, axis=0)
    count = context.merge_call(lambda strategy, n: strategy.reduce("SUM", n, None), (tf.ones([]),))
    is_first = tf.cast(tf.equal(context.replica_id_in_sync_group, 0), tf.float32)
    return tf.reduce_max(everyones) / count + is_first * tf.reduce_mean(everyones)


def divides_two_losses(model, errors, kept):
    return (tf.reduce_mean(errors) + tf.reduce_max(errors)) / kept


@pytest.mark.parametrize(
    "loss_of",
    [
        averaged,
        pytest.param(asks_the_strategy, marks=pytest.mark.quick),
        asks_the_context,
        gathers_and_merges,
    ],
)
def test_a_step_that_asks_is_told_of_one_replica(loss_of):
    assert train(with_step(loss_of))


def test_an_eager_step_is_told_so_too_and_its_metrics_are_still_right():
    def make():
        model = with_step(asks_the_strategy)()
        model.run_eagerly = True
        return model

    assert_fit_alike(make, X, Y, epochs=1)


@pytest.mark.parametrize(
    ("loss_of", "replicas"), [(divides, 4), (multiplies, 4), (divides, 2), (divides_two_losses, 2)]
)
def test_a_loss_divided_by_a_constant_that_equals_the_count_is_refused(loss_of, replicas):
    _, many = twins(with_step(loss_of), mirrored(replicas))
    before = many.get_weights()[0]
    cause = rf"by {replicas} \(test_steps_for_replicas.py:\d+.*step_written_for"
    with pytest.raises(ValueError, match=cause):
        many.fit(X, Y, verbose=0)
    np.testing.assert_array_equal(many.get_weights()[0], before)


def test_such_a_division_is_seen_in_a_step_that_is_a_tf_function():
    _, many = twins(with_step(divides), mirrored(2))
    many.train_step = tf.function(many.train_step)
    with pytest.raises(ValueError, match="divides its whole loss by 2"):
        many.fit(X, Y, verbose=0)


def test_the_option_settles_it_either_way():
    assert not train(with_step(divides), step_written_for="replicas")
    quartered = with_step(lambda model, errors, kept: tf.reduce_mean(errors) / 4)
    assert train(quartered, step_written_for="one_device")


@pytest.mark.parametrize(
    ("loss_of", "replicas"),
    [
        (lambda model, errors, kept: tf.reduce_mean(errors) + 0.25 * tf.reduce_max(errors), 4),
        (lambda model, errors, kept: 0.5 * tf.reduce_mean(errors), 2),
        (lambda model, errors, kept: tf.reduce_mean(errors) / 1, 1),
    ],
    ids=["a weighted term", "a half", "one replica"],
)
def test_a_weight_is_not_taken_for_scaling(loss_of, replicas):
    assert train(with_step(loss_of), replicas)


def test_a_compiled_weight_is_not_taken_for_scaling():
    assert train(lambda: compiled(dense(), loss_weights=[0.25]))


def test_an_inputs_batch_size_decides_nothing():
    def make():
        stack = [layers.Dense(3), layers.BatchNormalization(epsilon=0.1), layers.Dense(1)]
        model = keras.Sequential(stack)
        model(X[:2])
        return compiled(model)

    assert train(make)


def for_one_share():
    count = 8 // tf.distribute.get_strategy().num_replicas_in_sync
    fixed = layers.Lambda(lambda x: tf.reshape(x, [count, 4]), (4,))
    return compiled(keras.Sequential([keras.Input((4,)), fixed, layers.Dense(1)]))


def test_one_replicas_row_count_gets_one_devices_error_and_a_hint():
    _, many = twins(for_one_share, mirrored(4))
    with pytest.raises(ValueError, match=r"(?s)reshape.*step_written_for"):
        many.fit(X, Y, verbose=0)
    with many.distribute_strategy.scope():
        many.compile("sgd", "mse", steps_per_execution=2)  # Its trace does not know the rows.
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)shape.*step_written_for"):
        many.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), shuffle=False, verbose=0)
    assert not train(for_one_share, step_written_for="replicas")


def test_another_error_gets_no_hint_and_no_second_try():
    calls = []

    def fails(model, errors, kept):
        calls.append(kept)
        raise ValueError("mine")

    with pytest.raises(ValueError, match=r"mine\s*$"):
        twins(with_step(fails))[1].fit(X, Y, verbose=0)
    assert len(calls) == 1


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
@pytest.mark.parametrize("steps", [1, 2])
def test_shares_of_different_lengths_need_the_option(library, steps):
    def loss(**options):
        strategy = mirrored(2, **options)
        with strategy.scope():
            head = library.layers.Dense(1, kernel_initializer="ones")
            pool = library.layers.GlobalAveragePooling1D()
            model = library.Sequential([library.Input((None, 4)), pool, head])
            model.compile(library.optimizers.SGD(0.0), "mse", steps_per_execution=steps)
        shares = tf.data.Dataset.range(1, 5).map(
            lambda n: (tf.ones([2, n, 4]), tf.fill([2, 1], tf.cast(n, "float32")))
        )
        data = strategy.distribute_datasets_from_function(lambda _: shares)
        return model.fit(data, steps_per_epoch=2, shuffle=False, verbose=0).history["loss"]

    assert loss(step_written_for="replicas") == pytest.approx([3.5])
    with pytest.raises(ValueError, match=r"more than their rows.*step_written_for"):
        loss()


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


@pytest.mark.parametrize("eager", [False, True])
def test_on_replicas_the_logged_metrics_cover_all_rows(eager):
    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
        metrics = [keras.metrics.AUC(name="auc"), keras.metrics.TruePositives(0.1, name="count")]
        return compiled(model, "binary_crossentropy", metrics=metrics, run_eagerly=eager)

    x, y = rows(14, 4), (rows(14, 1, seed=1) > 0).astype("float32")
    alone, many = (
        model.evaluate(x, y, batch_size=6, verbose=0, return_dict=True)
        for model in twins(make, mirrored(3, step_written_for="replicas"))
    )
    assert list(many) == list(alone)
    np.testing.assert_allclose(list(many.values()), list(alone.values()), **CLOSE)
