"""Losses and their logs are one device's. With 8 rows, the last batch leaves a replica empty."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

from tests.training.programs import (
    Largest,
    Penalties,
    balanced,
    contrastive,
    root_mean_square,
    worst,
)
from tests.training.twins import (
    assert_fit_alike,
    compiled,
    dense,
    no_warnings,
    rows,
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


def test_every_reduction_with_masks_and_sample_and_loss_weights():
    def make():
        each = [losses.MeanSquaredError(reduction) for reduction in REDUCTIONS]
        return compiled(heads(4, masked=True), each, loss_weights=[1.0, 0.5, 2.0, 0.1])

    x, y = tokens(8), rows(8, 5, 2)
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


class OwnCall(losses.Loss):
    def __call__(self, y_true, y_pred, sample_weight=None):
        return ops.mean(ops.abs(y_true - y_pred))


def test_losses_that_are_no_sums_over_rows():
    def each():
        own = [root_mean_square, contrastive, balanced, worst]
        return [losses.Dice(), losses.Tversky(axis=0), *own, OwnCall()]

    count = len(each())
    y = (rows(8, 2, seed=1) > 0).astype("float32")
    assert_fit_alike(
        lambda: compiled(heads(count, activation="sigmoid"), each()),
        rows(8, 4),
        [y] * count,
        epochs=1,
    )


def test_circle_loss_pairs_rows_of_different_replicas():
    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.UnitNormalization()])
        return compiled(model, losses.Circle(gamma=2.0))

    assert_fit_alike(make, rows(12, 4), np.array([0, 1, 2] * 4, "float32"))


def test_added_losses_of_every_make_around_a_collective():
    def make():
        model = dense(Penalties(), layers.BatchNormalization(epsilon=0.1, synchronized=True))
        # On one device, TensorFlow's graph of this model now and then gives other numbers.
        return compiled(model, run_eagerly=not tf.distribute.has_strategy())

    assert_fit_alike(make, rows(8, 4), rows(8, 1))


def test_metrics_that_are_no_sums_over_rows():
    def make():
        metrics = [Largest(), root_mean_square, contrastive, losses.Huber(name="huber")]
        return compiled(dense(outputs=2), metrics=[*metrics, keras.metrics.R2Score()])

    assert_fit_alike(make, rows(8, 4), rows(8, 2, seed=1))


def test_several_steps_in_one_execution():
    def make():
        return compiled(heads(2), ["mse", "mae"], steps_per_execution=2)

    assert_fit_alike(make, rows(14, 4), [rows(14, 2, seed=1)] * 2, epochs=1)
