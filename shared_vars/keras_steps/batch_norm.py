"""For `sync_batch_norm=False`: in a partitioned step, each replica normalizes its rows alone.

The moving statistics are still those of the whole batch. No replica waits for them, so those of all
layers cross in one exchange.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from shared_vars import partition
from shared_vars._tf import keras_layers
from shared_vars._tf.classes import wrap_method
from shared_vars.settings import settings_of
from shared_vars.variables import one_device


def adopt(builder: Any) -> None:
    if getattr(type(builder), "call", None) is keras.layers.BatchNormalization.call:
        wrap_method(builder, "call", _call)


def _call(layer: Any, stock: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    mode = one_device.current()
    settings = settings_of(mode.real_strategy) if mode and mode.is_traced else None
    is_own = settings is not None and settings.sync_batch_norm is False
    axes = keras_layers.reduction_axes(layer)
    is_plain = not layer.synchronized and not getattr(layer, "renorm", False) and 0 in axes
    if (
        not (is_own and is_plain and training and layer.trainable)
        or keras_layers.in_symbolic_scope()
    ):
        return stock(inputs, training=training, mask=mask)

    x = tf.cast(inputs, keras.backend.result_type(inputs.dtype.name, "float32"))
    within_rows = [axis for axis in axes if axis != 0]
    weights = None if mask is None else tf.cast(mask, x.dtype)[..., None]

    def row_means(values: Any) -> Any:
        if weights is not None:
            values = tf.where(weights > 0, values, tf.zeros_like(values))
        return tf.reduce_mean(values, within_rows, keepdims=True) if within_rows else values

    counts = None if weights is None else row_means(weights)

    def share_mean(values: Any) -> Any:
        mean = partition.share_mean(row_means(values))
        return mean if counts is None else tf.math.divide_no_nan(mean, partition.share_mean(counts))

    mean = share_mean(x)
    variance = share_mean(tf.math.squared_difference(x, tf.stop_gradient(mean)))
    _update_statistics(layer, tf.stop_gradient(mean), tf.stop_gradient(variance), counts)

    shape = [1 if axis in axes else -1 for axis in range(x.shape.rank)]
    factor = tf.math.rsqrt(variance + layer.epsilon)
    if layer.scale:
        factor *= tf.reshape(tf.cast(layer.gamma, x.dtype), shape)
    offset = -mean * factor
    if layer.center:
        offset += tf.reshape(tf.cast(layer.beta, x.dtype), shape)
    return tf.cast(x * factor + offset, layer.compute_dtype)


def _update_statistics(layer: Any, means: Any, variances: Any, counts: Any) -> None:
    """The arguments have each row's share's moments. Squares of a large mean need float64."""
    means, variances = tf.cast(means, tf.float64), tf.cast(variances, tf.float64)
    powers = tf.stack([means, variances + tf.square(means)], 1)
    if counts is None:
        whole = tf.reduce_mean(powers, 0)
    else:
        counts = tf.cast(counts, tf.float64)[:, None]
        whole = tf.math.divide_no_nan(tf.reduce_sum(powers * counts, 0), tf.reduce_sum(counts))
    mean, variance = whole[0], tf.maximum(whole[1] - tf.square(whole[0]), 0)
    for moving, new in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        old = tf.convert_to_tensor(moving.value)
        new = tf.cast(tf.reshape(new, [-1]), old.dtype)
        moving.assign(old * layer.momentum + new * (1.0 - layer.momentum))
