"""Remembers which trace a tf.function picked for plain tensors.

TensorFlow works out a call's type from scratch each time. Once the variables are merged, that can
be a third of the call.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context, polymorphic_function
from tensorflow.python.framework import ops
from tensorflow.python.profiler import trace
from tensorflow.python.util import traceback_utils

from shared_vars._tf import runtime

_MOST_SHORTCUTS = 64
# Their types depend on more than dtype and shape.
_HANDLE_TYPES = frozenset({tf.resource.as_datatype_enum, tf.variant.as_datatype_enum})


class Shortcuts:
    """For a tf.function. Its `_function_cache` has `shortcuts`, which each new trace empties."""

    _function_cache: Any

    @traceback_utils.filter_traceback
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = None if kwargs or self._run_functions_eagerly else _call_type(args)
        shortcuts = self._function_cache.shortcuts
        concrete = shortcuts.get(key)
        if concrete is not None:
            counter = polymorphic_function._frequent_tracing_detector_manager
            counter.called_without_tracing(self._key_for_call_stats)
            return concrete._call_flat(list(args), concrete.captured_inputs)

        result = super().__call__(*args, **kwargs)  # type: ignore[misc]
        shortcuts = self._function_cache.shortcuts
        if key is not None and key not in shortcuts and len(shortcuts) < _MOST_SHORTCUTS:
            shortcuts[key] = _trace_for(self, args)
        return result


def _call_type(args: Sequence[Any]) -> Hashable | None:
    """All that the choice of a trace depends on, or None if it may depend on more."""
    profiling = trace.enabled() if callable(trace.enabled) else trace.enabled
    if profiling or not runtime.runs_at_once():
        return None
    types = []
    for value in args:
        if type(value) is not ops.EagerTensor or value._datatype_enum() in _HANDLE_TYPES:
            return None
        types.append((value._datatype_enum(), value._shape_tuple()))
    return function_context.make_function_context(), tuple(types)


def _trace_for(fn: Any, args: Sequence[Any]) -> Any:
    """The trace that has just run, if its inputs are exactly `args`."""
    concrete = fn._get_concrete_function_garbage_collected(*args)
    # A default argument or a capture by reference may change between calls, and force a new trace.
    plain = len(concrete.function_type.parameters) == len(args)
    return concrete if plain and not fn._function_captures.capture_types else None
