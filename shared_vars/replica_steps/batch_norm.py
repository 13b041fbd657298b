"""Keeps BatchNormalization finite on an empty share, and its statistics those of all rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_training
from shared_vars.replica_steps import shares
from shared_vars.replica_steps.shares import Share


@dataclasses.dataclass
class _Record:
    """A layer's moving statistics before the step, and the moments of each of its calls."""

    layer: Any
    before: tuple[Any, Any] | None = None  # None if a call was in a cond or a loop.
    calls: list[Any] = dataclasses.field(default_factory=list)


def moments(layer: Any, former: Any, inputs: Any, mask: Any = None) -> Any:
    """Wraps the method that gives a training call its mean and variance."""
    settings = shares.replica_settings()
    share = shares.current()
    if settings is None or not (settings.sync_batch_norm or settings.like_one_device):
        return former(inputs, mask)
    table = _own_moments(layer, former, inputs, mask)
    synchronized = settings.sync_batch_norm or layer.synchronized or getattr(layer, "renorm", False)
    if share is not None and not synchronized and not keras_training.in_stateless_scope():
        if share.in_own_graph():
            if id(layer) not in share.moments:
                before = tf.identity(layer.moving_mean), tf.identity(layer.moving_variance)
                share.moments[id(layer)] = _Record(layer, before)
            share.moments[id(layer)].calls.append(table)
            return table[1:]
        if shares.in_control_flow():
            share.moments[id(layer)] = _Record(layer)
            return table[1:]
    # A nested function is traced once for many steps, so nothing can be left to the step's end.
    return _combined(_from_all_replicas(tf.stack(table)))


def moments_of_step(share: Share) -> Any:
    """A table of the moments that this replica has taken, and the statistics before the step."""
    records = list(share.moments.values())
    share.step.normalizations = [(record.layer, len(record.calls) or 1) for record in records]
    if not records:
        return ()
    for record in records:
        if record.before is None:  # The moments are out of reach, so the copies are averaged.
            mean, variance = record.layer.moving_mean, record.layer.moving_variance
            rows = tf.fill(mean.shape, tf.cast(share.rows, mean.dtype))
            record.calls = [(rows, tf.identity(mean), tf.identity(variance))]
    calls = [call for record in records for call in record.calls]
    dtype = tf.float64 if any(call[1].dtype == tf.float64 for call in calls) else tf.float32
    table = tf.reshape(
        tf.concat([tf.cast(x, dtype) for row in zip(*calls) for x in row], 0), [3, -1]
    )
    return tf.stop_gradient(table), [record.before for record in records]


def update_statistics_in_replica(share: Share) -> None:
    """Overwrites what each replica's own rows did to the moving statistics, in one collective."""
    moments = moments_of_step(share)
    if moments:
        whole = _combined(_from_all_replicas(moments[0]))
        for variable, value in _new_statistics(share.step.normalizations, whole, moments[1]):
            variable.assign(value)


def update_statistics_after_run(
    strategy: Any, normalizations: list[tuple[Any, int]], moments: Any
) -> None:
    """The same for one worker after its step, from each `moments_of_step`. It costs less."""
    if not moments:
        return
    devices = strategy.extended.worker_devices
    tables, befores = zip(*strategy.experimental_local_results(moments))
    with tf.device(devices[0]):
        whole = tf.stack(_combined(tf.stack(tables)))
    for index, before in enumerate(befores):
        # Each device receives one tensor, however many layers there are.
        with tf.device(devices[index]):
            for variable, value in _new_statistics(normalizations, tf.unstack(whole), before):
                copies = strategy.experimental_local_results(variable.value)
                if index < len(copies):  # A layer built outside the scope has only one.
                    copies[index].assign(value)


def _new_statistics(
    normalizations: list[tuple[Any, int]], whole: Any, befores: list[Any]
) -> Iterator[tuple[Any, Any]]:
    """Each moving statistic, and its value once the moments of all rows count for each call."""
    sizes = [layer.moving_mean.shape[0] for layer, calls in normalizations for _ in range(calls)]
    wholes = zip(*(tf.split(x, sizes) for x in whole))
    for (layer, calls), moving in zip(normalizations, befores):
        variables, momentum = (layer.moving_mean, layer.moving_variance), layer.momentum
        for _ in range(calls):
            new = [tf.cast(x, variables[0].dtype) for x in next(wholes)]
            if moving is not None:
                new = [old * momentum + x * (1.0 - momentum) for old, x in zip(moving, new)]
            moving = new
        yield from zip(variables, moving)


def _own_moments(layer: Any, former: Any, inputs: Any, mask: Any) -> tuple[Any, Any, Any]:
    """The count, mean and variance of each channel in this share. All are zero if it is empty."""
    channels = layer.moving_mean.shape[0]
    if mask is None:
        axes = keras_training.reduction_axes(layer)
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
    return shares.all_sum(shares.in_own_slot(table))


def _combined(tables: Any) -> tuple[Any, Any]:
    """The mean and variance of all shares, from each one's table of counts, means and variances.

    Sums of squares would be less to send, but lose the variance when the mean is large.
    """
    counts, means, variances = tf.unstack(tables, 3, axis=1)
    weights = tf.stop_gradient(tf.math.divide_no_nan(counts, tf.reduce_sum(counts, 0)))
    mean = tf.reduce_sum(weights * means, 0)
    return mean, tf.reduce_sum(weights * (variances + tf.square(means - mean)), 0)
