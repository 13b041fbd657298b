"""Losses and their logs are one device's. With 8 rows, the last batch leaves a replica empty."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

from tests.support import mirrored
from tests.training.twins import (
    assert_fit_alike,
    compiled,
    dense,
    fit,
    no_warnings,
    rows,
    twins,
)

pytestmark = no_warnings
REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum")


def heads(count, masked=False, activation=None):
    if masked:
        inputs = keras.Input((5,), dtype="int32")
        x = layers.Embedding(9, 3, mask_zero=True)(inputs)
    else:
        inputs = keras.Input((4,))
        x = layers.Dense(3, "tanh")(inputs)
    return keras.Model(inputs, [layers.Dense(2, activation, name=f"o{i}")(x) for i in range(count)])


def tokens(count):
    rng = np.random.default_rng(0)
    return (
        rng.integers(1, 9, (count, 5)) * (np.arange(5) < rng.integers(0, 6, (count, 1)))
    ).astype("int32")


@pytest.mark.quick
@pytest.mark.gpu_subset
def test_short_and_empty_shares_with_penalties_and_validation():
    def make():
        penalized = layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l2")
        return compiled(dense(penalized), metrics=["mae"])

    validation = rows(5, 4, seed=2), rows(5, 1, seed=3)
    assert_fit_alike(make, rows(8, 4), rows(8, 1, seed=1), validation_data=validation)


@pytest.mark.parametrize("masked", [False, True])
def test_every_reduction_with_sample_and_loss_weights(masked):
    def make():
        each = [losses.MeanSquaredError(reduction) for reduction in REDUCTIONS]
        return compiled(heads(4, masked), each, loss_weights=[1.0, 0.5, 2.0, 0.1])

    x, y = (tokens(8), rows(8, 5, 2)) if masked else (rows(8, 4), rows(8, 2))
    weights = abs(rows(*y.shape[:-1], seed=1))
    assert_fit_alike(make, x, [y] * 4, sample_weight=[weights] * 4)


def test_a_loss_without_reduction():
    def make():
        return compiled(dense(), losses.MeanSquaredError(reduction=None))

    assert_fit_alike(make, rows(8, 4), rows(8, 1))


def test_class_weights_and_metrics_that_are_no_means():
    def make():
        metrics = [keras.metrics.AUC(name="auc"), keras.metrics.F1Score(threshold=0.5)]
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
        return compiled(model, "binary_crossentropy", metrics=metrics, weighted_metrics=["acc"])

    labels = (rows(11, 1, seed=1) > 0).astype("float32")
    assert_fit_alike(make, rows(11, 4), labels, class_weight={0: 0.3, 1: 2.0}, batch_size=7)


def root_mean_square(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


def contrastive(y_true, y_pred):
    scores = ops.matmul(y_pred, ops.transpose(y_true))
    return ops.logsumexp(scores, axis=1) - ops.sum(y_pred * y_true, axis=1)


def balanced(y_true, y_pred):
    return ops.mean(ops.square(y_true - y_pred) / (0.1 + ops.mean(y_true, axis=0)), axis=-1)


def worst(y_true, y_pred):
    return ops.max(ops.abs(y_true - y_pred))


class OwnCall(losses.Loss):
    def __call__(self, y_true, y_pred, sample_weight=None):
        return ops.mean(ops.abs(y_true - y_pred))


@pytest.mark.parametrize("eager", [False, True])
def test_losses_that_are_no_sums_over_rows(eager):
    def each():
        own = [root_mean_square, contrastive, balanced, worst]
        return [losses.Dice(), losses.Tversky(axis=0), *own, *([] if eager else [OwnCall()])]

    count = len(each())
    y = (rows(8, 2, seed=1) > 0).astype("float32")
    assert_fit_alike(
        lambda: compiled(heads(count, activation="sigmoid"), each(), run_eagerly=eager),
        rows(8, 4),
        [y] * count,
        epochs=1,
    )


def test_circle_loss_pairs_rows_of_different_replicas():
    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.UnitNormalization()])
        return compiled(model, losses.Circle(gamma=2.0))

    assert_fit_alike(make, rows(12, 4), np.array([0, 1, 2] * 4, "float32"))


class Penalties(layers.Layer):
    def __init__(self):
        super().__init__()
        self.distance = losses.MeanAbsoluteError()

    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        self.add_loss(self.scale * ops.mean(ops.square(x)))
        self.add_loss(0.1 * ops.sum(ops.abs(x)))
        self.add_loss(ops.sum(ops.square(ops.mean(x, axis=0) - 0.1)))
        self.add_loss(ops.mean(ops.square(x - ops.mean(x, axis=0))))
        self.add_loss(ops.sum(x * x) / ops.cast(ops.shape(x)[0], "float32"))
        self.add_loss(0.1 * ops.square(self.scale))
        self.add_loss(self.distance(ops.ones_like(x), x))
        return x


def test_added_losses_of_every_make_around_a_collective():
    def make():
        model = dense(Penalties(), layers.BatchNormalization(epsilon=0.1, synchronized=True))
        # On one device, TensorFlow's graph of this model now and then gives other numbers.
        return compiled(model, run_eagerly=not tf.distribute.has_strategy())

    assert_fit_alike(make, rows(8, 4), rows(8, 1))


def test_an_added_loss_that_pairs_rows_gets_one_warning():
    class Pairs(layers.Layer):
        def call(self, x):
            self.add_loss(ops.mean(ops.matmul(x, ops.transpose(x))))
            return x

    _, many = twins(lambda: compiled(dense(Pairs(name="pairs"))))
    with pytest.warns(UserWarning, match="the layer 'pairs' adds") as caught:
        history = fit(many, rows(8, 4), rows(8, 1))
    assert sum("pairs" in str(x.message) for x in caught) == 1
    assert np.isfinite(history["loss"]).all()


class Largest(keras.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros", name="value")
        self.means = self.add_variable((), "zeros", name="means")
        self.batches = self.add_variable((), "zeros", name="batches")
        self.total = self.add_variable((), "zeros", name="total")

    def update_state(self, y_true, y_pred, sample_weight=None):
        errors = ops.abs(y_true - y_pred)
        self.value.assign(ops.maximum(self.value, ops.max(errors)))
        self.means.assign_add(ops.mean(errors))
        self.batches.assign_add(1)
        self.total.assign_add(ops.sum(errors))

    def result(self):
        return self.value + self.means / self.batches + self.total + self.batches


def test_metrics_that_are_no_sums_over_rows():
    def make():
        metrics = [Largest(), root_mean_square, contrastive, losses.Huber(name="huber")]
        return compiled(dense(outputs=2), metrics=[*metrics, keras.metrics.R2Score()])

    assert_fit_alike(make, rows(8, 4), rows(8, 2, seed=1))


def test_shares_padded_to_different_lengths():
    def make():
        return compiled(keras.Sequential([keras.Input((None, 4)), layers.Dense(1)]))

    strategy = mirrored(2)
    alone, many = twins(make, strategy)
    shares = [(rows(2, length, 4), rows(2, length, 1, seed=1)) for length in (1, 3)]
    spec = tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, None, 1))
    data = tf.data.Dataset.from_generator(lambda: shares, output_signature=spec)
    got = many.evaluate(
        strategy.distribute_datasets_from_function(lambda _: data), steps=1, verbose=0
    )
    steps = [
        np.concatenate([x.reshape(-1, 1, x.shape[-1]) for x in parts]) for parts in zip(*shares)
    ]
    assert got == pytest.approx(alone.evaluate(*steps, verbose=0), rel=1e-5)


def test_several_steps_in_one_execution():
    def make():
        return compiled(heads(2), ["mse", "mae"], steps_per_execution=2)

    assert_fit_alike(make, rows(14, 4), [rows(14, 2, seed=1)] * 2, epochs=1)


def test_even_batches_need_no_collective_for_the_loss(monkeypatch):
    _, many = twins(lambda: compiled(dense(layers.Dense(2, kernel_regularizer="l2"))))
    monkeypatch.delattr(tf.distribute.ReplicaContext.__mro__[1], "all_reduce")
    assert many.evaluate(rows(8, 4), rows(8, 1), batch_size=6, verbose=0) > 0
