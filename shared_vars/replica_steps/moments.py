"""Keeps BatchNormalization finite on an empty share, and its statistics those of all rows."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_layers
from shared_vars.replica_steps import replicas

# Keras calls a layer's method, so this is the only way from a replica's step to that method.
_step = threading.local()


@dataclasses.dataclass
class _Record:
    """A layer's moving statistics before the step, and the moments of each of its calls."""

    layer: Any
    before: tuple[Any, Any] | None = None  # None if a call was in a cond or a loop.
    calls: list[Any] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def equal_statistics() -> Iterator[None]:
    """Surrounds a replica's step. At its end, all layers' statistics take one all-reduce."""
    _step.graph, _step.records = tf.compat.v1.get_default_graph(), {}
    try:
        yield
        if _step.records:
            _update_statistics(list(_step.records.values()))
    finally:
        vars(_step).clear()


def of_share(layer: Any, former: Any, inputs: Any, mask: Any = None) -> Any:
    """Wraps the method that gives a training call its mean and variance."""
    settings = replicas.running_settings()
    if settings is None or not (settings.sync_batch_norm or settings.like_one_device):
        return former(inputs, mask)
    table = _own_moments(layer, former, inputs, mask)
    synchronized = settings.sync_batch_norm or layer.synchronized or getattr(layer, "renorm", False)
    if vars(_step) and not synchronized and not keras_layers.in_stateless_scope():
        graph = innermost = tf.compat.v1.get_default_graph()
        while graph is not _step.graph and getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        if innermost is _step.graph:
            if id(layer) not in _step.records:
                before = tf.identity(layer.moving_mean), tf.identity(layer.moving_variance)
                _step.records[id(layer)] = _Record(layer, before)
            _step.records[id(layer)].calls.append(table)
            return table[1:]
        if graph is not innermost:  # Replicas may part ways in a cond or a loop, so none can wait.
            _step.records[id(layer)] = _Record(layer)
            return table[1:]
    # A nested function is traced once for many steps, so nothing can be left to the step's end.
    return _combined(_from_all_replicas(tf.stack(table)))


def _update_statistics(records: list[_Record]) -> None:
    """Overwrites what the replica's own rows did to the moving statistics."""
    for record in records:
        if record.before is None:  # The moments are out of reach, so the copies are averaged.
            mean, variance = record.layer.moving_mean, record.layer.moving_variance
            record.calls = [(tf.ones_like(mean), tf.identity(mean), tf.identity(variance))]
    calls = [call for record in records for call in record.calls]
    dtype = tf.float64 if any(call[1].dtype == tf.float64 for call in calls) else tf.float32
    table = tf.concat([tf.cast(x, dtype) for row in zip(*calls) for x in row], 0)
    of_all_rows = _combined(_from_all_replicas(tf.stop_gradient(tf.reshape(table, [3, -1]))))
    sizes = [record.layer.moving_mean.shape[0] for record in records for _ in record.calls]
    by_call = zip(*(tf.split(x, sizes) for x in of_all_rows))
    for record in records:
        layer, moving = record.layer, record.before
        for _ in record.calls:
            new: Any = [tf.cast(x, layer.moving_mean.dtype) for x in next(by_call)]
            if moving is not None:
                new = [a * layer.momentum + b * (1.0 - layer.momentum) for a, b in zip(moving, new)]
            moving = new
        for variable, value in zip((layer.moving_mean, layer.moving_variance), moving or ()):
            variable.assign(value)


def _own_moments(layer: Any, former: Any, inputs: Any, mask: Any) -> tuple[Any, Any, Any]:
    """The count, mean and variance of each channel in this share. All are zero if it is empty."""
    channels = layer.moving_mean.shape[0]
    if mask is None:
        axes = keras_layers.reduction_axes(layer)
        count = tf.cast(tf.size(inputs) // channels, inputs.dtype)
        weight = 1 / tf.maximum(count, 1)
        mean = tf.reduce_sum(inputs, axes, keepdims=True) * weight
        squares = tf.math.squared_difference(inputs, tf.stop_gradient(mean))
        mean, variance = tf.reshape(mean, [channels]), tf.reduce_sum(squares, axes) * weight
    else:
        count = tf.reduce_sum(tf.cast(mask, inputs.dtype))
        mean, variance = (
            tf.where(count > 0, tf.reshape(x, [channels]), tf.zeros([channels], x.dtype))
            for x in former(inputs, mask)
        )
    return tf.fill([channels], count), mean, variance


def _from_all_replicas(table: Any) -> Any:
    """Each replica puts its table among zeros, so that their sum is the stack of all."""
    context = tf.distribute.get_replica_context()
    index = tf.cast(context.replica_id_in_sync_group, tf.int32)
    own = tf.pad(table[None], [[index, context.num_replicas_in_sync - 1 - index], [0, 0], [0, 0]])
    return tf.ensure_shape(context.all_reduce("SUM", own), [None, *table.shape])


def _combined(tables: Any) -> tuple[Any, Any]:
    """The mean and variance of all shares, from each one's table of counts, means and variances.

    Sums of squares would be less to send, but lose the variance when the mean is large.
    """
    counts, means, variances = tf.unstack(tables, 3, axis=1)
    weights = tf.stop_gradient(tf.math.divide_no_nan(counts, tf.reduce_sum(counts, 0)))
    mean = tf.reduce_sum(weights * means, 0)
    return mean, tf.reduce_sum(weights * (variances + tf.square(means - mean)), 0)
