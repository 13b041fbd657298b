"""The insides of tf.functions and their traces."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.function.capture.capture_container import FunctionCaptures
from tensorflow.core.function.polymorphism.function_cache import FunctionCache
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    function_context,
    polymorphic_function,
    transform,
)
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import gradients_util, resource_variable_ops
from tensorflow.python.profiler import trace
from tensorflow.python.util.traceback_utils import filter_traceback

__all__ = ["EagerTensor", "FunctionCache", "filter_traceback"]


def missing_hook() -> str | None:
    """The first thing that merged calls need and this TensorFlow lacks."""
    concrete = concrete_function.ConcreteFunction
    needs = [
        (transform, "CONCRETE_FUNCTION_CALLBACKS"),
        (concrete, "_call_flat"),
        (concrete, "inference_fn"),
        (EagerTensor, "_summarize_value"),
    ]
    return next((f"{owner.__name__}.{x}" for owner, x in needs if not hasattr(owner, x)), None)


def is_concrete(fn: Any) -> bool:
    return isinstance(fn, tf.types.experimental.ConcreteFunction)


def is_polymorphic(fn: Any) -> bool:
    return isinstance(fn, tf.__internal__.function.Function)


def is_eager_tensor(value: Any) -> bool:
    return isinstance(value, EagerTensor)


def fixed_captures(concrete: Any) -> dict[int, Any]:
    """The captures that are the same on every call, by their index among the arguments."""
    fixed = [capture for capture in concrete._captured_inputs if not callable(capture)]
    late = tf.nest.flatten(concrete.graph.deferred_internal_captures, expand_composites=True)
    first = len(concrete.graph.inputs) - len(fixed) - len(late)
    leading = itertools.takewhile(lambda x: not callable(x), concrete._captured_inputs)
    return dict(enumerate(leading, first))


def would_be_recorded(concrete: Any, tensors: Sequence[Any]) -> bool:
    """Whether a tape or an accumulator wants an eager call. As in a call, tapes start to watch."""
    for variable in concrete.graph.variables:
        resource_variable_ops.variable_accessed(variable)
    wanted = gradients_util.PossibleTapeGradientTypes(tensors)
    return bool(wanted != gradients_util.POSSIBLE_GRADIENT_TYPES_NONE)


def options_of(fn: Any) -> dict[str, Any]:
    """The arguments with which `tf.function` made `fn`."""
    return {
        "input_signature": fn.input_signature,
        "autograph": fn._autograph,
        "jit_compile": fn._jit_compile,
        "reduce_retracing": fn._reduce_retracing,
        "experimental_autograph_options": fn._experimental_autograph_options,
        "experimental_attributes": fn._attributes,
    }


def forget_traces(fn: Any, cache: Any) -> None:
    """Has a tf.function trace afresh, into an empty FunctionCache."""
    fn._function_cache, fn._function_captures = cache, FunctionCaptures()
    fn._created_variables = fn._variable_creation_config = fn._no_variable_creation_config = None


def trace_for(fn: Any, args: Sequence[Any]) -> Any:
    """As `fn.get_concrete_function`, but the trace is still freed along with `fn`."""
    return fn._get_concrete_function_garbage_collected(*args)


def captures_by_reference(fn: Any) -> bool:
    return bool(fn._function_captures.capture_types)


def count_call_without_tracing(fn: Any) -> None:
    """TensorFlow warns of frequent retracing by the share of calls that trace."""
    counter = polymorphic_function._frequent_tracing_detector_manager
    counter.called_without_tracing(fn._key_for_call_stats)


def calling_context() -> Hashable:
    """What the choice of a trace depends on, apart from the arguments."""
    return function_context.make_function_context()


def dtype_and_shape(value: Any) -> tuple[int, tuple[int, ...]] | None:
    """Those of an eager tensor, by the quickest way. None for any other value."""
    return (value._datatype_enum(), value._shape_tuple()) if type(value) is EagerTensor else None


def is_profiling() -> bool:
    return bool(trace.enabled() if callable(trace.enabled) else trace.enabled)
