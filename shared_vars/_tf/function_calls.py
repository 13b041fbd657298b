"""Private ways to call functions: a FuncGraph with any inputs, a tf.function with other types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_type_utils

from shared_vars._tf.classes import require


def clone(fn: Any, body: Callable[..., Any], input_signature: Sequence[Any] | None) -> Any:
    """A tf.function with the options of `fn`, and another body and signature."""
    other = fn._clone(body)
    require(other, "_function_type", "_default_values")
    other._function_type, other._default_values = function_type_utils.make_function_type(
        body, input_signature
    )
    return other


def signature_arguments(fn: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """A call's value for each entry of a tf.function's `input_signature`, defaults included."""
    names = list(fn.function_type.parameters)[: len(fn.input_signature)]
    given = fn.function_type.bind(*args, **kwargs).arguments
    if given.keys() - names:
        raise TypeError(
            f"{fn.__name__} takes only the {len(names)} arguments of its input_signature."
        )
    return tuple(given[name] if name in given else fn._default_values[name] for name in names)


def traced_once(fn: Callable[..., Any], *specs: Any) -> Any:
    """A concrete function of `fn`, which makes no variables that its caller would have to see."""
    with tf.device(None):
        return tf.function(lambda *args: fn(*args), autograph=False).get_concrete_function(*specs)


def call_flat(concrete: Any, tensors: Sequence[Any]) -> Any:
    """Calls a concrete function, without the time that it takes to check its arguments."""
    return concrete._call_flat(list(tensors), concrete.captured_inputs)


def run_traced(fn: Callable[[], Any]) -> Any:
    """Runs `fn` once, as a graph."""
    return call_flat(traced_once(fn), [])
