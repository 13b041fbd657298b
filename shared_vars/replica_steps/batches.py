"""Counts the rows of a step's batch, and deals them out if every replica was handed all."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import distribute
from shared_vars.replica_steps import shares

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor, np.ndarray)


def tensors_in(structure: Any) -> list[Any]:
    """The dense, ragged and sparse tensors of a structure."""
    return [x for x in tf.nest.flatten(structure) if isinstance(x, _TENSORS)]


def rows_of(value: Any) -> Any:
    """The length of the first axis: an int if it is static, or else a tensor. One for a scalar."""
    shape = tf.TensorShape(value.shape)
    if shape.rank == 0:
        return 1
    if shape[:1].is_fully_defined():
        return shape[0]
    return (
        tf.cast(value.nrows(), tf.int32)
        if isinstance(value, tf.RaggedTensor)
        else tf.shape(value)[0]
    )


def is_distributed(data: Any) -> bool:
    """Whether each replica has its own share of `data`."""
    return any(isinstance(x, tf.distribute.DistributedValues) for x in tf.nest.flatten(data))


def local_shares(strategy: Any, data: Any) -> list[list[Any]]:
    """The tensors of each of this worker's replicas."""
    count = len(strategy.extended.worker_devices)
    return [tensors_in(distribute.select(index, data)) for index in range(count)]


def are_static(local: list[list[Any]]) -> bool:
    """Whether the trace knows how many rows each share has."""
    return all(tf.TensorShape(x.shape)[:1].is_fully_defined() for share in local for x in share[:1])


def are_even(local: list[list[Any]]) -> bool:
    """Whether all replicas are known to have tensors of the same shapes."""
    shapes = [[tf.TensorShape(x.shape) for x in share] for share in local]
    is_static = all(x.is_fully_defined() for x in shapes[0])
    return is_static and all(x == shapes[0] for x in shapes) and not shares.on_several_workers()


def have_rows_alike(local: list[list[Any]]) -> bool:
    """Whether a row is known to have the same shape in every share."""
    for parts in zip(*local):
        shapes = [tf.TensorShape(x.shape)[1:] for x in parts]
        if not all(shape.is_fully_defined() and shape == shapes[0] for shape in shapes):
            return False
    return True


def counted(data: Any) -> list[Any]:
    """The tensors whose rows Keras's steps count: the first input, and the targets."""
    inputs, targets = (*data, None)[:2] if isinstance(data, tuple) else (data, None)
    return tensors_in(inputs)[:1] + tensors_in(targets)


def total_rows(strategy: Any, data: Any) -> list[Any]:
    """The rows of each `counted` tensor on all of this worker's replicas together."""
    count = len(strategy.extended.worker_devices)
    local = [counted(distribute.select(index, data)) for index in range(count)]
    totals = [sum(rows_of(x) for x in parts) for parts in zip(*local)]
    return [tf.cast(total, tf.float32) if tf.is_tensor(total) else float(total) for total in totals]


def without_static_rows(data: Any) -> Any:
    """`data` with a first axis of unknown length, so that uneven shares trace alike."""

    def relax(value: Any) -> Any:
        if not isinstance(value, tf.Tensor) or not value.shape.rank or value.shape[0] is None:
            return value
        return tf.compat.v1.placeholder_with_default(value, [None, *value.shape[1:]])

    return tf.nest.map_structure(relax, data)


def can_be_dealt(data: Any) -> bool:
    """Whether a whole batch is all tensors with rows, and they have as many as each other."""
    shapes = [tf.TensorShape(x.shape) for x in tensors_in(data)]
    if not shapes or len(shapes) < sum(x is not None for x in tf.nest.flatten(data)):
        return False
    return all(x.rank and x[:1].is_compatible_with(shapes[0][:1]) for x in shapes)


def place_among_holders(data: Any, predicting: bool) -> tuple[Any, Any]:
    """This replica's position among those that were handed the same batch, and their number.

    Workers may all pass one batch, or each a batch of its own. A fingerprint tells which.
    """
    index, replicas = shares.replica_id(), shares.replicas()
    if not shares.on_several_workers():
        return index, replicas
    parts = tf.nest.flatten(tensors_in(data), expand_composites=True)
    prints = tf.concat([tf.fingerprint(tf.reshape(x, [1, -1])) for x in parts], 0)
    table = shares.all_sum(shares.in_own_slot(tf.cast(prints, tf.float32)))
    local = len(tf.distribute.get_strategy().extended.worker_devices)
    same = tf.reduce_all(tf.equal(table, table[0]))
    if not predicting:
        return tf.where(same, index, index % local), tf.where(same, replicas, local)
    # Keras joins the outputs of each worker's first replica, then those of each second, and so on.
    # So a worker's own batch stays in one piece only if its first replica takes all of it.
    position = index % local * (replicas // local) + index // local
    return tf.where(same, position, index % local), tf.where(same, replicas, 1)


def own_rows(data: Any, index: Any, replicas: Any) -> Any:
    """The share of a whole batch that falls to the replica at `index`, out of `replicas`."""
    rows = rows_of(tensors_in(data)[0])
    most = -(-rows // replicas)
    start, stop = (tf.minimum(position * most, rows) for position in (index, index + 1))

    def take(value: Any) -> Any:
        if not isinstance(value, _TENSORS):
            return value
        if isinstance(value, tf.SparseTensor):
            corner = tf.one_hot(0, value.shape.rank, dtype=tf.int64) * tf.cast(start, tf.int64)
            size = tf.concat([[tf.cast(stop - start, tf.int64)], value.dense_shape[1:]], 0)
            part = tf.sparse.slice(value, corner, size)
            part.set_shape([None, *value.shape[1:]])
            return part
        if isinstance(value, tf.RaggedTensor):
            return value[start:stop]
        even = isinstance(most, int) and most * replicas == rows
        part = tf.convert_to_tensor(value)[start:stop]
        return tf.ensure_shape(part, [most if even else None, *value.shape[1:]])

    return tf.nest.map_structure(take, data)
