"""Tells a call's tensors from its other arguments."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import distributed_input, functions
from shared_vars.partition.batches import Batch, Role, parts_of, with_rows

_PerReplica = distributed_input.PerReplica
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
                *[functions.dtype_and_shape(p) or tf.type_spec_from_value(p) for p in parts_of(x)],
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
        if kind is not _PerReplica and tf.nest.is_nested(value):
            paths = tuple(tf.__internal__.nest.yield_flat_paths(value))
            return (kind, paths, *map(self._take, tf.nest.flatten(value)))
        value = _plain(value)
        if isinstance(value, _TENSORS):
            self.tensors.append(value)
            return tf.Tensor
        is_simple = value is None or isinstance(value, (bool, bytes, float, int, str, type))
        return (type(value), value) if is_simple else _Identity(value)

    @property
    def are_dense(self) -> bool:
        return all(isinstance(parts_of(x)[0], tf.Tensor) for x in self.tensors)

    def filled(self, tensors: Sequence[Any]) -> tuple[Any, Any]:
        """The arguments and keyword arguments, with other tensors."""
        given = iter(tensors)
        plain = map(_plain, tf.nest.flatten(self._given))
        leaves = [next(given) if isinstance(x, _TENSORS) else x for x in plain]
        return tf.nest.pack_sequence_as(self._given, leaves)

    def with_tensors(self, parts: Sequence[Any]) -> Arguments:
        """The same call with tensors of the types that `specs` gave."""
        other = copy.copy(self)
        other.tensors = [_PerReplica(x) if isinstance(x, list) else x for x in parts]
        return other

    def specs(self, batch: Batch, mesh: Any) -> list[Any]:
        """What this worker passes to a trace for `batch`. Shares are a list."""
        own = None if batch.counts is None else [batch.counts[at] for at in batch.positions(mesh)]
        specs = []
        for role, spec in zip(batch.roles, batch.specs):
            if role is Role.SHARES:
                spec = [with_rows(spec, rows) for rows in own or [None] * len(mesh.devices)]
            elif role is Role.DEALT and not batch.repeated:
                spec = with_rows(spec, None if own is None else sum(own))
            specs.append(spec)
        return specs

    def flat(self, batch: Batch) -> list[Any]:
        """The tensors in the order of `specs`. A share with no rows gets the others' lengths."""
        if all(batch.counts) and self.are_dense:
            return [part for argument in self.tensors for part in parts_of(argument)]
        flat = []
        for argument, role, spec in zip(self.tensors, batch.roles, batch.specs):
            for part in parts_of(argument):
                if not isinstance(part, tf.Tensor):
                    flat += tf.nest.flatten(part, expand_composites=True)
                elif role is Role.SHARES and 0 in batch.counts and not part.shape[0]:
                    flat.append(tf.zeros([0, *spec.shape[1:]], spec.dtype))
                else:
                    flat.append(part)
        return flat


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
