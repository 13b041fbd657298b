"""Private parts of Keras 3's layers, losses and metrics. Importing this imports Keras."""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.losses.loss import apply_mask, reduce_weighted_values
from keras.src.trainers.compile_utils import CompileLoss

__all__ = [
    "CompileLoss",
    "apply_mask",
    "get_keras_mask",
    "in_stateless_scope",
    "in_symbolic_scope",
    "reduce_weighted_values",
    "set_keras_mask",
]


def layers_in(layer: Any) -> list[Any]:
    """The layer and all layers below it."""
    return layer._flatten_layers()


def seed_generators(layer: Any) -> list[Any]:
    """The layer's own seed generators."""
    return layer._seed_generators


def own_state(layer: Any) -> list[Any]:
    """The layer's own variables that no optimizer trains."""
    return layer._non_trainable_variables


def added_losses(layer: Any) -> Any:
    """The list to which the layer's `add_loss` appends."""
    return layer._losses


def set_added_losses(layer: Any, losses: Any) -> None:
    """Replaces that list."""
    vars(layer)["_losses"] = losses


@functools.cache
def averages_activity_penalties() -> bool:
    """Whether Keras divides an activity penalty by the number of rows. Call this eagerly."""
    layer = keras.layers.Identity(activity_regularizer=keras.regularizers.L1(1.0), name="probe")
    layer(keras.ops.ones([2, 1]))
    return float(layer.losses[0]) < 2


@functools.cache
def pools_no_rows() -> bool:
    """Whether GlobalAveragePooling1D takes a masked batch of no rows. Up to 3.13 it does not."""
    with tf.init_scope():
        layer = keras.layers.GlobalAveragePooling1D(name="probe")
        try:
            layer.call(tf.zeros([0, 1, 1]), tf.zeros([0, 1], tf.bool))
        except tf.errors.InvalidArgumentError:
            return False
    return True


def compiled_loss(model: Any) -> Any:
    """The object that applies the losses given to `compile`, or None."""
    return model._compile_loss


def compiled_losses(compiled: Any) -> list[Any]:
    """The Loss objects that it applies. There are none until it is built."""
    return [entry.loss for entry in compiled._flat_losses or ()]


def loss_tracker(model: Any) -> Any:
    """The metric that logs the total loss, or None before `compile`."""
    return model._loss_tracker


def inner_metrics(metric: Any) -> list[Any]:
    """The metrics that a metric holds."""
    return [*metric._metrics, *getattr(metric, "metrics", ())]


def own_variables(metric: Any) -> list[Any]:
    """A metric's variables, without those of the metrics that it holds."""
    return metric._variables


def function_options(loss: Any) -> dict[str, Any]:
    """The keyword arguments with which a loss calls the function that it wraps."""
    return getattr(loss, "_fn_kwargs", {})


def reduction_axes(normalization: Any) -> list[int]:
    """The axes over which a BatchNormalization takes its moments."""
    return list(normalization._reduction_axes)


def set_global_seed_generator(generator: Any) -> None:
    """Sets what this thread draws from when a random op of Keras is given no seed."""
    global_state.set_global_attribute("global_seed_generator", generator)


def metric_function(metric: Any) -> Any:
    """The function whose values a MeanMetricWrapper averages."""
    return metric._fn


def sublayers(layer: Any) -> list[Any]:
    """The layers directly below a layer."""
    return list(layer._layers)


def compiled_metrics(model: Any) -> Any:
    """The object that updates the metrics given to `compile`, or None."""
    return model._compile_metrics
