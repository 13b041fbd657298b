"""Splits a step's arguments into what differs by replica and what does not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, func_graphs
from shared_vars.shared_traces.refusal import CannotShare


class Arguments:
    """The arguments of one `run`.

    Raises:
        CannotShare: The replicas get values that cannot be a function's inputs.
    """

    def __init__(self, args: Any, kwargs: Any, replicas: int) -> None:
        self._structure = args, kwargs
        self._leaves = tf.nest.flatten(self._structure)
        differing = [leaf for leaf in self._leaves if _differs(leaf)]
        self._parts = [distribute.select(index, differing) for index in range(replicas)]
        for part in tf.nest.flatten(self._parts):
            _check(part)
        self._specs = [tf.nest.map_structure(_spec, parts) for parts in self._parts]

    def first_with_same_types(self, index: int) -> int:
        """The first replica whose arguments have the same types and shapes as this one's."""
        return self._specs.index(self._specs[index])

    def are_alike(self) -> bool:
        """Whether one trace fits every replica."""
        return all(specs == self._specs[0] for specs in self._specs)

    def tensors(self, index: int) -> list[Any]:
        """One replica's parts of the distributed arguments, as a flat list."""
        return [x for x in self._flat(index) if x is not None]

    def filled(self, index: int, tensors: Sequence[Any]) -> tuple[Any, Any]:
        """One replica's `args` and `kwargs`, with `tensors` in place of `self.tensors(index)`."""
        given = iter(tensors)
        flat = [None if x is None else next(given) for x in self._flat(index)]
        parts = iter(tf.nest.pack_sequence_as(self._parts[index], flat, expand_composites=True))
        leaves = [next(parts) if _differs(leaf) else leaf for leaf in self._leaves]
        return tf.nest.pack_sequence_as(self._structure, leaves)

    def _flat(self, index: int) -> list[Any]:
        return tf.nest.flatten(self._parts[index], expand_composites=True)


def _differs(leaf: Any) -> bool:
    return isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable)


def _spec(part: Any) -> Any:
    return None if part is None else tf.type_spec_from_value(part)


def _check(part: Any) -> None:
    if part is None:
        return
    is_tensor = isinstance(part, (tf.Tensor, tf.__internal__.CompositeTensor))
    if not is_tensor or isinstance(part, tf.Variable):
        raise CannotShare(f"each replica is given its own {type(part).__name__}")
    if func_graphs.mask_of(part) is not None:
        raise CannotShare("an argument carries a Keras mask")
    for tensor in tf.nest.flatten(part, expand_composites=True):
        if tensor.dtype == tf.resource:
            raise CannotShare("each replica is given its own resource")
        if not tf.is_symbolic_tensor(tensor) or tensor.op.type == "Const":
            raise CannotShare("each replica is given a constant, whose value Python can read")
