"""Finds the trace that suits a Keras step's argument, at a small part of TensorFlow's cost.

To choose a trace, TensorFlow builds, hashes and checks a type for each replica's tensors on every
call. For a small model that takes longer than the step.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from shared_vars._tf import distributed_input, functions, runtime
from shared_vars.input.hooks import EagerIterator

_MOST_SHAPES = 1024
# The type of such a tensor depends on more than its dtype and shape.
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


class ChosenTraces:
    """The trace that TensorFlow chose for each type of argument of one tf.function."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, Any] = {}

    def lookup(self, fn: Any, cache: Any, argument: Any) -> tuple[Any, list[Any]]:
        """The trace and its inputs. The trace is None if TensorFlow must make the call itself.

        `cache` holds all of `fn`'s traces. A new one may suit an argument better than the last did.
        """
        count = fn.experimental_get_tracing_count()  # The first call may also make variables.
        quick = count and runtime.runs_at_once() and not functions.is_profiling()
        flat = _flatten(argument) if quick else None
        if flat is None:
            return None, []
        key = (flat[0], cache, count, functions.calling_context())
        concrete = self._traces.get(key)
        if concrete is None:
            if len(self._traces) >= _MOST_SHAPES:
                self._traces.clear()
            concrete = self._traces[key] = functions.trace_for(fn, [argument])
        functions.count_call_without_tracing(fn)
        return concrete, list(flat[1])


def _flatten(argument: Any) -> tuple[Hashable, list[Any]] | None:
    """A key for the argument's type, and its tensors in the order in which a trace takes them.

    It is None for anything but our iterators and plain nests of dense batches.
    """
    if EagerIterator in type(argument).__mro__:
        return argument.as_argument
    leaves: list[Any] = []
    structure = _structure(argument, leaves)
    types = tuple(map(functions.dtype_and_shape, leaves))
    if any(found is None or found[0] in _HANDLES for found in types):
        return None
    return (structure, types), leaves


def _structure(value: Any, leaves: list[Any]) -> Any:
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
