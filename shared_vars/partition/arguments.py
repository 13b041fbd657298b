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
    """

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.tensors: list[Any] = []
        self._others: list[Any] = []
        leaves = list(map(_plain, tf.nest.flatten((args, kwargs))))
        for leaf in leaves:
            is_tensor = isinstance(leaf, _TENSORS)
            self._others.append(_Tensor if is_tensor else leaf)
            self.tensors += [leaf] * is_tensor
        self._nest = tf.nest.pack_sequence_as((args, kwargs), self._others)

    @property
    def structure(self) -> Hashable:
        """All that a trace depends on, apart from the tensors' shapes and dtypes."""
        return _key(self._nest)

    @property
    def types(self) -> tuple[Any, ...]:
        return tuple(
            (
                type(x),
                *(functions.dtype_and_shape(p) or tf.type_spec_from_value(p) for p in parts_of(x)),
            )
            for x in self.tensors
        )

    @property
    def are_dense(self) -> bool:
        return all(isinstance(parts_of(x)[0], tf.Tensor) for x in self.tensors)

    def filled(self, tensors: Sequence[Any]) -> tuple[Any, Any]:
        """The arguments and keyword arguments, with other tensors."""
        given = iter(tensors)
        leaves = [next(given) if x is _Tensor else x for x in self._others]
        return tf.nest.pack_sequence_as(self._nest, leaves)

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


class _Tensor:
    """Marks a tensor's place."""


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


def _key(value: Any) -> Hashable:
    if isinstance(value, (tuple, list)):
        return (type(value), *map(_key, value))
    if isinstance(value, dict):
        return (type(value), *((name, _key(value[name])) for name in sorted(value)))
    if tf.nest.is_nested(value):
        return (type(value), *map(_key, tf.nest.flatten(value)))
    if value is None or isinstance(value, (bool, bytes, float, int, str, type)):
        return type(value), value
    return _Identity(value)


class _Identity:
    """Any other object stands for itself. A bound method is made afresh each time, but is equal."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._key = value if callable(value) and isinstance(value, Hashable) else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._key == other._key
