"""Steps that users write for one device train like it."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.training.programs import descend
from tests.training.twins import (
    assert_fit_alike,
    compiled,
    dense,
    no_warnings,
    rows,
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
