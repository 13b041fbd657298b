"""Remembers which trace a tf.function picked for plain tensors.

TensorFlow works out a call's type from scratch each time. Once the variables are merged, that can
be a third of the call.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import functions, runtime

_MOST_SHORTCUTS = 64
# The type of such a tensor depends on more than its dtype and shape.
_HANDLE_TYPES = frozenset({tf.resource.as_datatype_enum, tf.variant.as_datatype_enum})


def call_type(args: Sequence[Any]) -> Hashable | None:
    """All that the choice of a trace depends on, or None if it may depend on more."""
    if functions.is_profiling() or not runtime.runs_at_once():
        return None
    types = []
    for value in args:
        found = functions.dtype_and_shape(value)
        if found is None or found[0] in _HANDLE_TYPES:
            return None
        types.append(found)
    return functions.calling_context(), tuple(types)


def remember(shortcuts: dict[object, Any], key: Hashable, fn: Any, args: Sequence[Any]) -> None:
    """Notes the trace that has just run for `args`, or None if TensorFlow must choose each time."""
    if key not in shortcuts and len(shortcuts) < _MOST_SHORTCUTS:
        concrete = functions.trace_for(fn, args)
        # A default argument or a capture by reference may change, and so force a new trace.
        has_defaults = len(concrete.function_type.parameters) != len(args)
        shortcuts[key] = None if has_defaults or functions.captures_by_reference(fn) else concrete
