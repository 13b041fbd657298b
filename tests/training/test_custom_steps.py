"""Steps that users write for one device train like it, whether or not they can be partitioned."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.support import mirrored
from tests.training.programs import descend
from tests.training.twins import (
    assert_fit_alike,
    assert_same_logs,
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
HUBER = keras.losses.Huber()


def penalized(cls):
    layer = layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
    return compiled(dense(layer, cls=cls), metrics=["mae"] if cls is AsInTheGuide else None)


class AsInTheGuide(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=y_pred)
        descend(self, tape, loss)
        for metric in self.metrics:
            if metric.name == "loss":
                metric.update_state(loss)
            else:
                metric.update_state(y, y_pred)
        return self.get_metrics_result()


class OwnLossesAndTrackers(keras.Sequential):
    def __init__(self, *args):
        super().__init__(*args)
        self.distances = {"square": keras.losses.MeanSquaredError(reduction="sum")}
        self.mean, self.sum = keras.metrics.Mean(name="mean"), keras.metrics.Sum(name="sum")

    @tf.function
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = ops.sqrt(self.distances["square"](y, y_pred)) + HUBER(y, y_pred)
            loss += sum(self.losses)
        descend(self, tape, loss)
        self.mean.update_state(ops.mean(ops.abs(y - y_pred)))
        self.sum.update_state(loss)
        return {"a": self.mean.result(), "b": self.sum.result(), "c": loss, "d": ops.mean(y_pred)}


class OwnComputeLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        usual = super().compute_loss(x, y, y_pred, sample_weight, training)
        return usual + 0.5 * ops.mean(ops.abs(y - y_pred)) + ops.sum(self.losses)


class PlainMean(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
        descend(self, tape, loss)
        return {"error": loss}


@pytest.mark.parametrize("cls", [OwnLossesAndTrackers, OwnComputeLoss, PlainMean])
def test_a_custom_step(cls):
    assert_fit_alike(lambda: penalized(cls), X, Y, epochs=1)


def test_a_custom_step_that_runs_eagerly():
    def make():
        model = penalized(AsInTheGuide)
        model.run_eagerly = True
        return model

    assert_fit_alike(make, X, Y, epochs=1)


def for_one_share(cls):
    """A model that is built for the rows that one replica gets of a batch of six."""
    rows = 6 // tf.distribute.get_strategy().num_replicas_in_sync
    penalized = layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
    fixed = layers.Lambda(lambda x: tf.reshape(x, [rows, 3]))
    model = cls([keras.Input((4,), batch_size=rows), penalized, fixed, layers.Dense(1)])
    return compiled(model, metrics=["mae"] if cls is AsInTheGuide else None)


def even_batches():
    return tf.data.Dataset.from_tensor_slices((rows(12, 4), rows(12, 1, seed=1))).batch(6, True)


@pytest.mark.parametrize("cls", [AsInTheGuide, OwnLossesAndTrackers, OwnComputeLoss])
def test_a_custom_step_of_a_model_that_is_built_for_one_share(cls):
    alone, many = twins(lambda: for_one_share(cls))
    logs = [fit(x, even_batches(), batch_size=None, epochs=1) for x in (many, alone)]
    assert_same_logs(*logs)
    assert_same_weights(many, alone)


def test_a_plain_mean_that_cannot_be_partitioned_is_refused():
    _, many = twins(lambda: for_one_share(PlainMean))
    with pytest.raises(ValueError, match=r"test_custom_steps.py:\d+ in train_step.* 3 times too"):
        fit(many, even_batches(), batch_size=None)


def masked_mean(y_true, y_pred):
    counts = ops.cast(ops.not_equal(y_true, 0), "float32")
    return ops.sum(ops.abs(y_true - y_pred) * counts) / ops.sum(counts)


@pytest.mark.parametrize("loss", ["mse", masked_mean])
def test_shares_padded_to_different_lengths(loss):
    def make():
        return compiled(keras.Sequential([keras.Input((None, 4)), layers.Dense(1)]), loss)

    strategy = mirrored(2)
    alone, many = twins(make, strategy)
    shares = [(rows(2, length, 4), rows(2, length, 1, seed=1)) for length in (1, 3)]
    spec = tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, None, 1))
    data = tf.data.Dataset.from_generator(lambda: shares, output_signature=spec).repeat()
    data = strategy.distribute_datasets_from_function(lambda _: data)
    steps = [
        np.concatenate([x.reshape(-1, 1, x.shape[-1]) for x in parts]) for parts in zip(*shares)
    ]
    got = fit(many, data, batch_size=None, steps_per_epoch=1)
    assert_same_logs(got, fit(alone, *steps, batch_size=8))
    assert_same_weights(many, alone)
