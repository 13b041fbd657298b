"""Losses, layers and a metric that span the rows of a batch."""

import keras
from keras import layers, losses, ops


def root_mean_square(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


def contrastive(y_true, y_pred):
    scores = ops.matmul(y_pred, ops.transpose(y_true))
    return ops.logsumexp(scores, axis=1) - ops.sum(y_pred * y_true, axis=1)


def balanced(y_true, y_pred):
    return ops.mean(ops.square(y_true - y_pred) / (0.1 + ops.mean(y_true, axis=0)), axis=-1)


def worst(y_true, y_pred):
    return ops.max(ops.abs(y_true - y_pred))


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
        self.add_loss(ops.mean(ops.matmul(x, ops.transpose(x))))
        return x


class Running(layers.Layer):
    def __init__(self, aggregation):
        super().__init__(name="running")
        self.calls = self.add_weight((), "zeros", trainable=False, name="calls")
        self.level = self.add_weight(
            (), "zeros", trainable=False, name="level", aggregation=aggregation
        )

    def call(self, x):
        self.calls.assign_add(1.0)
        self.add_loss(ops.mean(ops.square(x - self.level)))
        self.level.assign(0.5 * self.level + ops.mean(x))
        return x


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


def descend(model, tape, loss):
    gradients = tape.gradient(loss, model.trainable_weights)
    model.optimizer.apply(gradients, model.trainable_weights)
