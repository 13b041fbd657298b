"""Traces a step that makes mirrored variables, without having to run it."""

from __future__ import annotations

import functools
import re
from typing import Any

import tensorflow as tf

_COPY_NAME = re.compile(r"(.*)/replica_[0-9]+/")
_AFTER_STRATEGIES_BEFORE_TF_FUNCTION = 75


def concrete_function(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`fn.get_concrete_function`, also when the trace makes mirrored variables.

    A strategy starts a variable's other copies from a read of the first, which only the step itself
    can evaluate. Here they start from the first copy's own initial value.
    """
    initial_values: dict[str, Any] = {}

    def create(next_creator: Any, **arguments: Any) -> Any:
        if not tf.inside_function():
            return next_creator(**arguments)
        value = arguments.get("initial_value")
        copy = _COPY_NAME.fullmatch(arguments.get("name") or "")
        if copy and copy[1] in initial_values:
            value = initial_values[copy[1]]
        elif callable(value):
            value = functools.cache(value)
        variable = next_creator(**{**arguments, "initial_value": value})
        initial_values[variable.name.partition(":")[0]] = value
        return variable

    graph = tf.compat.v1.get_default_graph()
    with graph._variable_creator_scope(create, priority=_AFTER_STRATEGIES_BEFORE_TF_FUNCTION):
        return fn.get_concrete_function(*args, **kwargs)
