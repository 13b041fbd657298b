"""Steps and loops that users write train like one device, and are never scaled twice."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.support import mirrored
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
HUBER = keras.losses.Huber()


def penalized(cls):
    layer = layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
    return compiled(dense(layer, cls=cls), metrics=["mae"] if cls is AsInTheGuide else None)


def descend(model, tape, loss):
    gradients = tape.gradient(loss, model.trainable_weights)
    model.optimizer.apply(gradients, model.trainable_weights)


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


class CallsKeras(keras.Sequential):
    def train_step(self, data):
        return {**super().train_step(data), "target": ops.mean(data[1])}


class OwnComputeLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        usual = super().compute_loss(x, y, y_pred, sample_weight, training)
        return usual + 0.5 * ops.mean(ops.abs(y - y_pred)) + ops.sum(self.losses)


class ScalesInComputeLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        penalty = (
            ops.sum(ops.square(self.weights[0])) / self.distribute_strategy.num_replicas_in_sync
        )
        return tf.nn.compute_average_loss(ops.abs(y - y_pred), global_batch_size=6) + penalty


@pytest.mark.parametrize(
    "cls", [AsInTheGuide, OwnLossesAndTrackers, CallsKeras, OwnComputeLoss, ScalesInComputeLoss]
)
def test_a_custom_step(cls):
    assert_fit_alike(lambda: penalized(cls), X, Y)


def test_a_custom_step_that_runs_eagerly():
    def make():
        model = penalized(AsInTheGuide)
        model.run_eagerly = True
        return model

    assert_fit_alike(make, X, Y, epochs=1)


def test_a_step_that_scales_for_its_logs_itself():
    class Aware(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            descend(self, tape, loss)
            return {"total": loss * self.distribute_strategy.num_replicas_in_sync}

    assert_fit_alike(lambda: compiled(dense(cls=Aware)), X, Y)


def run_loop(model, loss_of, traced=True):
    strategy = model.distribute_strategy
    with strategy.scope():
        model.optimizer.build(model.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(model, y, model(x, training=True))
        descend(model, tape, loss)
        return loss

    def run(batch):
        return strategy.reduce("SUM", strategy.run(step, batch), axis=None)

    run = tf.function(run) if traced else run
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(6)
    return [float(run(batch)) for batch in strategy.experimental_distribute_dataset(data)]


LOOPS = {
    "compute_loss": lambda model, y, y_pred: model.compute_loss(y=y, y_pred=y_pred),
    "loss_object": lambda model, y, y_pred: HUBER(y, y_pred),
    "scaled": lambda model, y, y_pred: tf.nn.compute_average_loss(
        keras.losses.huber(y, y_pred), global_batch_size=6
    ),
}


@pytest.mark.parametrize(
    ("name", "traced"), [*((name, True) for name in LOOPS), ("compute_loss", False)]
)
def test_a_custom_loop(name, traced):
    alone, many = twins(lambda: penalized(keras.Sequential))
    np.testing.assert_allclose(
        run_loop(many, LOOPS[name], traced), run_loop(alone, LOOPS[name], traced), rtol=1e-5
    )
    assert_same_weights(many, alone)
    assert type(HUBER) is keras.losses.Huber


def test_a_plain_mean_gets_one_warning():
    class PlainMean(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
            descend(self, tape, loss)
            return {"error": loss}

    with mirrored(2).scope():
        model = compiled(dense(cls=PlainMean))
    with pytest.warns(UserWarning, match="PlainMean.train_step.* 2 times too large") as caught:
        fit(model, X, Y)
    assert sum("too large" in str(x.message) for x in caught) == 1
    with pytest.warns(UserWarning, match="run_loop.* 2 times too large"):
        run_loop(model, lambda _, y, y_pred: tf.reduce_mean(tf.square(y - y_pred)))


def test_a_mean_that_is_divided_by_hand_gets_no_warning():
    with mirrored(2).scope():
        model = compiled(dense())
    assert np.isfinite(run_loop(model, lambda _, y, p: tf.reduce_mean(tf.square(y - p)) / 2)).all()
