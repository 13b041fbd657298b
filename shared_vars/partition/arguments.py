"""Tells a call's tensors from its other arguments."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import distributed_input, functions
from shared_vars.partition.batches import Batch, Role, shares_of, with_rows

_PerReplica = distributed_input.PerReplica
_Batchable = tf.experimental.BatchableExtensionType
_TENSORS = (tf.Tensor, _PerReplica, tf.RaggedTensor, tf.SparseTensor, tf.experimental.ExtensionType)


class Arguments:
    """A call's arguments.

    Attributes:
        tensors: Those that hold tensors, whole or for each replica. Arrays become tensors.
        structure: All that a trace depends on, apart from the tensors' shapes and dtypes.
        types: Those shapes and dtypes.
    """

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.tensors: list[Any] = []
        self._given = args, kwargs
        self.structure = self._take(args), self._take(kwargs) if kwargs else None
        self.types: tuple[Any, ...] = tuple(
            (
                type(x),
                *[functions.dtype_and_shape(p) or tf.type_spec_from_value(p) for p in shares_of(x)],
            )
            for x in self.tensors
        )

    def _take(self, value: Any) -> Any:
        """Adds a nest's tensors, in `tf.nest`'s order, and returns a key for all else in it.

        This runs in every step, and `tf.nest` would take a tenth of a small model's.
        """
        kind = type(value)
        if kind is tuple or kind is list:
            return (kind, *map(self._take, value))
        if not isinstance(value, _PerReplica) and tf.nest.is_nested(value):
            paths = tuple(tf.__internal__.nest.yield_flat_paths(value))
            return (kind, paths, *map(self._take, tf.nest.flatten(value)))
        value = _plain(value)
        if _is_batched_extension(value):
            return _row_spec(value), self._take(_encoded(value))
        if isinstance(value, _TENSORS):
            self.tensors.append(value)
            return tf.Tensor
        is_simple = value is None or isinstance(value, (bool, bytes, float, int, str, type))
        return (type(value), value) if is_simple else _Identity(value)

    @property
    def shares(self) -> list[Any]:
        """The tensors that are distributed."""
        return [x for x in self.tensors if isinstance(x, _PerReplica)]

    @property
    def wholes(self) -> list[Any]:
        """The others."""
        return [x for x in self.tensors if not isinstance(x, _PerReplica)]

    @property
    def are_dense(self) -> bool:
        return all(isinstance(shares_of(x)[0], tf.Tensor) for x in self.tensors)

    def filled(self, tensors: Sequence[Any]) -> tuple[Any, Any]:
        """The arguments and keyword arguments, with other tensors."""
        return _filled(self._given, iter(tensors))

    def with_tensors(self, tensors: Sequence[Any]) -> Arguments:
        """The same call with tensors of the types that `specs` gave."""
        other = copy.copy(self)
        other.tensors = [_PerReplica(x) if isinstance(x, list) else x for x in tensors]
        return other

    def specs(self, batch: Batch, mesh: Any) -> list[Any]:
        """What this worker passes to a trace for `batch`. Shares are a list."""
        own = None if batch.counts is None else [batch.counts[at] for at in batch.positions(mesh)]
        specs = []
        for role, spec in zip(batch.roles, batch.specs):
            if role is Role.SHARES:
                spec = [with_rows(spec, rows) for rows in own or [None] * len(mesh.devices)]
            elif role is Role.JOINED:
                spec = [with_rows(spec, None)] * len(mesh.devices)
            elif role is Role.DEALT and not batch.repeated:
                spec = with_rows(spec, None if own is None else sum(own))
            specs.append(spec)
        return specs

    def flat(self, batch: Batch) -> list[Any]:
        """The tensors in the order of `specs`. A share with no rows gets the others' lengths."""
        if all(batch.counts) and self.are_dense and Role.JOINED not in batch.roles:
            return [share for argument in self.tensors for share in shares_of(argument)]
        flat = []
        for argument, role, spec in zip(self.tensors, batch.roles, batch.specs):
            for share in shares_of(argument):
                if not isinstance(share, tf.Tensor):
                    flat += tf.nest.flatten(share, expand_composites=True)
                elif role in (Role.SHARES, Role.JOINED) and not share.shape[0]:
                    # An input from another device would get new kernels, which draw afresh.
                    with tf.device(share.device):
                        flat.append(tf.zeros([0, *spec.shape[1:]], spec.dtype))
                else:
                    flat.append(share)
        return flat


def _filled(structure: Any, tensors: Iterator[Any]) -> Any:
    leaves = []
    for leaf in map(_plain, tf.nest.flatten(structure)):
        if _is_batched_extension(leaf):
            row, encoded = _row_spec(leaf), _filled(_encoded(leaf), tensors)
            shapes = (x.shape for x in tf.nest.flatten(encoded) if tf.is_tensor(x))
            spec = row.__batch_encoder__.batch(row, next(shapes, [None])[0])
            leaves.append(spec.__batch_encoder__.decode(spec, encoded))
        else:
            leaves.append(next(tensors) if isinstance(leaf, _TENSORS) else leaf)
    return tf.nest.pack_sequence_as(structure, leaves)


def _is_batched_extension(value: Any) -> bool:
    """Whether it holds each replica's rows of an ExtensionType."""
    return isinstance(value, _PerReplica) and isinstance(value.values[0], _Batchable)


def _row_spec(shares: Any) -> Any:
    spec = tf.type_spec_from_value(shares.values[0])
    return spec.__batch_encoder__.unbatch(spec)


def _encoded(shares: Any) -> Any:
    """The distributed values in which the type itself keeps its rows when a dataset batches it."""
    specs = map(tf.type_spec_from_value, shares.values)
    each = [spec.__batch_encoder__.encode(spec, x, 1) for spec, x in zip(specs, shares.values)]
    return tf.nest.map_structure(lambda *values: type(shares)(values), *each)


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return tf.convert_to_tensor(leaf)
    if isinstance(leaf, _PerReplica):
        if leaf.values[0] is None:
            return None
        is_plain = all(isinstance(x, _TENSORS) for x in leaf.values)
        return leaf if is_plain else _PerReplica([tf.convert_to_tensor(x) for x in leaf.values])
    if isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable):
        return leaf.values[0]
    return leaf


class _Identity:
    """Any other object stands for itself. A bound method is made afresh each time, but is equal."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._key = value if callable(value) and isinstance(value, Hashable) else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._key == other._key
