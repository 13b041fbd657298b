"""A model's first step builds what it uses, as on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support import mirrored
from tests.training.twins import (
    CLOSE,
    assert_same_logs,
    assert_same_weights,
    fit,
    no_warnings,
    rows,
)

pytestmark = no_warnings
X, Y = rows(12, 4), rows(12, 1, seed=1)
GROWING = {"initial_scale": 2.0, "dynamic_growth_steps": 1}


class Plain(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.head = layers.Dense(3), layers.Dense(1)

    def call(self, x):
        return self.head(self.body(x))


class WithHeadForTraining(Plain):
    def __init__(self):
        super().__init__()
        self.extra = layers.Dense(1)

    def call(self, x, training=False):
        return super().call(x) + (self.extra(x) if training else 0.0)


class WithFixedRows(Plain):
    def call(self, x):
        return super().call(tf.reshape(x, [6, -1]))


class WithAFeatureForEachRow(Plain):
    def call(self, x):
        return super().call(x @ tf.transpose(x))


class OwnStep(Plain):
    def features(self, x, y):
        return x

    def trained(self):
        return self.trainable_variables

    def loss_of(self, errors):
        return tf.reduce_mean(errors)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            predictions = self(self.features(*data))
            loss = self.loss_of(tf.square(predictions - data[1]))
        self.optimizer.apply(tape.gradient(loss, self.trained()), self.trained())
        return self.compute_metrics(*data, predictions)


class SeesLabels(OwnStep):
    def features(self, x, y):
        return tf.concat([x, y], 1)


class TrainsOnlyItsHead(OwnStep):
    def trained(self):
        return self.head.trainable_variables


class TrainsAPlainVariable(OwnStep):
    def __init__(self):
        super().__init__()
        self.gain = tf.Variable(1.0)

    def features(self, x, y):
        return x * self.gain

    def trained(self):
        return [*self.trainable_variables, self.gain]


class CallsALayerOfItsOwn(OwnStep):
    def __init__(self):
        super().__init__()
        self.first = layers.Dense(4)

    def features(self, x, y):
        return self.first(x)


class ForReplicas(SeesLabels):
    def loss_of(self, errors):
        return tf.nn.compute_average_loss(errors)


def compiled(strategy, cls):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = cls()
        model.compile(keras.optimizers.SGD(0.01, 0.9), "mse", metrics=["mae"])
    return model


@pytest.mark.parametrize(
    "cls",
    [
        WithHeadForTraining,
        WithFixedRows,
        WithAFeatureForEachRow,
        pytest.param(SeesLabels, marks=pytest.mark.quick),
        TrainsAPlainVariable,
        CallsALayerOfItsOwn,
        ForReplicas,
    ],
)
def test_an_unbuilt_model_gets_one_devices_variables(cls):
    alone, many = compiled(tf.distribute.get_strategy(), cls), compiled(mirrored(3), cls)
    assert_same_logs(fit(many, X, Y), fit(alone, X, Y))
    assert_same_weights(many, alone)
    ours, theirs = many.optimizer.variables, alone.optimizer.variables
    assert len(ours) == len(theirs)
    for slot, expected in zip(ours, theirs):
        np.testing.assert_allclose(slot.numpy(), expected.numpy(), **CLOSE)


def test_a_step_that_trains_some_weights_may_go_on_to_others_and_be_saved(tmp_path):
    alone = compiled(tf.distribute.get_strategy(), TrainsOnlyItsHead)
    alone(X)
    alone.optimizer.build(alone.trainable_variables)
    many = compiled(mirrored(3), TrainsOnlyItsHead)
    assert_same_logs(fit(many, X, Y), fit(alone, X, Y))
    for model in alone, many:
        model.trained = lambda model=model: model.body.trainable_variables
        model.make_train_function(force=True)
    assert_same_logs(fit(many, X, Y), fit(alone, X, Y))
    many.save_weights(tmp_path / "many.weights.h5")
    expected = [slot.numpy() for slot in alone.optimizer.variables]
    alone.load_weights(tmp_path / "many.weights.h5")
    for slot, value in zip(alone.optimizer.variables, expected):
        np.testing.assert_allclose(slot.numpy(), value, **CLOSE)


class ScalesItsLoss(Plain):
    """It has a second optimizer, which nothing builds ahead."""

    def __init__(self):
        super().__init__()
        self.other = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), **GROWING)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
            scaled = self.other.scale_loss(loss)
        self.other.apply(tape.gradient(scaled, self.weights), self.weights)
        return {"loss": loss}


class ScalesForReplicas(ScalesItsLoss):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(tf.square(self(data[0]) - data[1]))
            scaled = self.other.scale_loss(loss)
        self.other.apply(tape.gradient(scaled, self.weights), self.weights)
        return {"loss": loss}


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("cls", [Plain, ScalesItsLoss, ScalesForReplicas])
def test_no_step_keeps_the_loss_scale_of_an_unbuilt_optimizer(cls, built):
    def train(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = cls()
            if built:
                model(X)
            inner = keras.optimizers.SGD(0.01)
            model.compile(keras.optimizers.LossScaleOptimizer(inner, **GROWING), "mse")
        fit(model, X, Y)
        return model

    assert_same_weights(train(mirrored(3)), train(tf.distribute.get_strategy()))


def test_keras_own_steps_are_traced_once_and_evaluate_makes_no_slots():
    calls = []

    class Counting(Plain):
        def call(self, x):
            calls.append(self)
            return super().call(x)

    with mirrored().scope():
        model = Counting()
        model(X)
        model.compile("adam", "mse", metrics=["mae"])
    expected = np.abs(model(X) - Y).mean()
    calls.clear()
    assert model.evaluate(X, Y, batch_size=6, verbose=0)[1] == pytest.approx(expected, rel=1e-5)
    assert (len(calls), model.optimizer.built) == (1, False)
    model.fit(X, Y, batch_size=6, verbose=0)
    assert len(calls) == 2


def test_an_unbuilt_model_is_built_in_time_for_its_backup(tmp_path):
    def train(*epochs):
        backup = keras.callbacks.BackupAndRestore(tmp_path / str(epochs), delete_checkpoint=False)
        for count in epochs:
            model = compiled(mirrored(), Plain)
            model.fit(X, Y, 6, count, 0, [backup], shuffle=False)
        return model

    assert_same_weights(train(1, 2), train(2))


def test_tensorflows_own_numbers_come_with_its_early_build():
    seen = []
    model = compiled(mirrored(like_one_device=False), Plain)
    look = keras.callbacks.LambdaCallback(on_train_begin=lambda _: seen.append(len(model.weights)))
    model.fit(X, Y, callbacks=[look], verbose=0)
    assert seen == [4]
