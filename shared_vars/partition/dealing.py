"""Gives each replica its rows of a batch, as the inputs of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars.partition.batches import Batch, Role
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import WHOLE, Split
from shared_vars.partition.programs.program import Program
from shared_vars.partition.programs.share import Share
from shared_vars.partition.programs.values import Value

_ROWS = (Role.SHARES, Role.DEALT)


class Dealer:
    """Adds a batch's inputs to a program, and works out each device's tensors for them.

    Attributes:
        given: For each of the program's inputs so far, its tensors by device.
    """

    def __init__(self, program: Program, mesh: Any, batch: Batch) -> None:
        self._program, self._mesh, self._batch = program, mesh, batch
        self.given: list[list[Any]] = []
        counts, positions = batch.counts, batch.positions(mesh)
        self._is_static = isinstance(counts, tuple)
        if self._is_static:
            total: Any = sum(counts)
            starts = [sum(counts[:at]) for at in positions]
        else:
            total = tf.reduce_sum(counts)
            starts = [tf.reduce_sum(counts[:at]) for at in positions]
        self._rows = [counts[at] for at in positions]
        # With one row or none, there is nothing to share, and any length would seem to have rows.
        self._splits = not isinstance(total, int) or total > 1
        self._is_even = isinstance(batch.counts, tuple) and len(set(batch.counts)) == 1
        if self._is_even and self._splits:
            rows = held = batch.counts[0]
        else:
            rows, held = (
                self._number(self._rows),
                self._number([tf.maximum(x, 1) for x in self._rows]),
            )
        # A borrowed row is the batch's first, and gets the numbers that were drawn for that one.
        start = self._number([tf.where(tf.equal(n, 0), 0, x) for x, n in zip(starts, self._rows)])
        total = (
            total
            if isinstance(total, int) and self._splits
            else self._number([total] * len(positions))
        )
        program.share = Share(total, rows, held, start, self._number(positions), mesh.replicas)

    def value(self, tensors: Sequence[Any]) -> Value:
        """An input that is whole on each device, such as a variable's handle."""
        return Value(
            self._program, tensors[0].dtype, Facts(), WHOLE, self._input(tensors, tensors[0].shape)
        )

    def arguments(self, arguments: Sequence[Any]) -> list[Value]:
        """A value for each tensor in the arguments."""
        values = []
        for argument, role, spec in zip(arguments, self._batch.roles, self._batch.specs):
            if role in _ROWS and isinstance(spec, tf.TensorSpec) and self._splits:
                values.append(self._split(argument, role, spec))
                continue
            whole = joined(self._mesh, self._batch, argument, role)
            if role is Role.JOINED and isinstance(spec, tf.TensorSpec):
                whole.set_shape(spec.shape)
            for tensor in tf.nest.flatten(whole, expand_composites=True):
                values.append(self.value([tensor] * len(self._mesh.devices)))
                values[-1].gathered = role is not Role.WHOLE
        return values

    def _split(self, argument: Any, role: Role, spec: tf.TensorSpec) -> Value:
        dims = (self._program.share.batch_dim, *spec.shape[1:])
        value = Value(self._program, spec.dtype, Facts(dims), Split(0))
        is_dealt = role is Role.DEALT
        shares = dealt(self._mesh, self._batch, argument) if is_dealt else list(argument.values)
        value.keep(Split(0), self._input(self._never_empty(shares), value.shape_in(Split(0))))
        if is_dealt and self._batch.repeated is True:
            value.keep(WHOLE, self._input([argument] * len(shares), spec.shape))
        return value

    def _never_empty(self, shares: list[Any]) -> list[Any]:
        counts, mesh = self._batch.counts, self._mesh
        if isinstance(counts, tuple) and all(counts):
            return shares
        with tf.device(mesh.devices[0]):
            row = _first_row(shares)
            if mesh.workers > 1:
                lacks_one = tf.reduce_any(tf.equal(counts, 0))
                row = tf.cond(lacks_one, lambda: _first_row(mesh.collect(row)), lambda: row)
        held = []
        for device, share, rows in zip(mesh.devices, shares, self._rows):
            with tf.device(device):
                if self._is_static:
                    held.append(share if rows else row)
                else:
                    own = tf.reshape(share, tf.concat([[rows], tf.shape(row)[1:]], 0))
                    held.append(tf.concat([own, row[: tf.maximum(1 - rows, 0)]], 0))
        return held

    def _number(self, numbers: Sequence[Any]) -> Any:
        tensors = []
        for device, number in zip(self._mesh.devices, numbers):
            with tf.device(device):
                tensors.append(tf.cast(number, tf.int32))
        return self._input(tensors, [])

    def _input(self, tensors: Sequence[Any], shape: Any) -> Any:
        self.given.append(list(tensors))
        return self._program.input(tensors[0].dtype, shape)


def joined(mesh: Any, batch: Batch, argument: Any, role: Role) -> Any:
    """An argument as one device would be given it."""
    if role is Role.WHOLE:
        return argument
    if role is Role.DEALT:
        return _either(batch.repeated, lambda: argument, lambda: _join(mesh, [argument]))
    return _join(mesh, argument.values)


def dealt(mesh: Any, batch: Batch, argument: Any) -> list[Any]:
    """The rows of a whole argument that each of this worker's replicas gets."""
    positions, counts = batch.positions(mesh), batch.counts
    total = sum if isinstance(counts, tuple) else tf.reduce_sum
    skipped = _either(batch.repeated, lambda: 0, lambda: total(counts[: positions[0]]))
    return [_rows(argument, total(counts[:at]) - skipped, counts[at]) for at in positions]


def _rows(value: Any, start: Any, count: Any) -> Any:
    if not isinstance(value, tf.SparseTensor):
        return value[start : start + count]
    corner = tf.one_hot(0, value.shape.rank, dtype=tf.int64) * tf.cast(start, tf.int64)
    size = tf.concat([[tf.cast(count, tf.int64)], value.dense_shape[1:]], 0)
    rows = tf.sparse.slice(value, corner, size)
    rows.set_shape([None, *value.shape[1:]])
    return rows


def _join(mesh: Any, shares: Sequence[Any]) -> Any:
    pieces = []
    for share in shares if mesh.workers > 1 else ():
        tensors = map(mesh.collect, tf.nest.flatten(share, expand_composites=True))
        pieces += [_like(share, x) for x in zip(*tensors)]
    pieces = pieces or list(shares)
    if isinstance(pieces[0], tf.SparseTensor):
        return tf.sparse.concat(0, pieces, expand_nonconcat_dims=True)
    if isinstance(pieces[0], tf.RaggedTensor):
        return tf.concat(pieces, 0)
    # A share with no rows may have any other lengths.
    rest = tf.reduce_max([tf.shape(x)[1:] for x in pieces], 0)
    return tf.concat([tf.reshape(x, tf.concat([tf.shape(x)[:1], rest], 0)) for x in pieces], 0)


def _like(share: Any, tensors: Sequence[Any]) -> Any:
    """Another worker's share, from its tensors. It has rows of its own."""
    if isinstance(share, tf.SparseTensor):
        return tf.SparseTensor(*tensors)
    if isinstance(share, tf.RaggedTensor):
        return tf.RaggedTensor.from_nested_row_splits(tensors[0], tensors[1:], validate=False)
    return tensors[0]


def _first_row(shares: Sequence[Any]) -> Any:
    """The first row that any of `shares` has. It has no rows if they have none."""
    shape = tf.reduce_max([tf.shape(x[:1]) for x in shares], 0)
    flat = tf.concat([tf.reshape(x[:1], [-1]) for x in shares], 0)
    return tf.reshape(flat[: tf.reduce_prod(shape)], shape)


def _either(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return tf.cond(condition, if_true, if_false)
