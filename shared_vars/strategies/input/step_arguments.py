"""Describes the argument of a Keras step at a small part of TensorFlow's cost.

To choose a trace, TensorFlow builds, hashes and checks a type for each replica's tensors on every
call. For a small model that takes longer than the step.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from shared_vars._tf import distributed_input, functions

# The type of such a tensor depends on more than its dtype and shape.
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


def flatten(argument: Any) -> tuple[Hashable, list[Any]] | None:
    """A key for the argument's type, and its tensors in the order in which a trace takes them.

    It is None for anything but our iterators and plain nests of dense batches.
    """
    as_argument = getattr(argument, "shared_vars_argument", None)
    if as_argument is not None:
        return as_argument
    leaves: list[Any] = []
    structure = _structure(argument, leaves)
    types = tuple(map(functions.dtype_and_shape, leaves))
    if any(found is None or found[0] in _HANDLES for found in types):
        return None
    return (structure, types), leaves


def _structure(value: Any, leaves: list[Any]) -> Hashable:
    kind = type(value)
    if kind is distributed_input.PerReplica:
        leaves.extend(value.values)
        return len(value.values)
    if kind is tuple or kind is list:
        return (kind, *[_structure(item, leaves) for item in value])
    if kind is dict:
        return (kind, *[(key, _structure(value[key], leaves)) for key in sorted(value)])
    if value is not None:
        leaves.append(value)
    return kind
