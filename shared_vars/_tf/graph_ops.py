"""Looks at and changes the graph that is being traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import record

is_tape_recording = record.could_possibly_record


def set_constant(constant: Any, value: float) -> None:
    """Gives a scalar constant another value, for all the ops that use it."""
    proto = tf.make_tensor_proto(value, constant.dtype)
    constant.op._set_attr("value", attr_value_pb2.AttrValue(tensor=proto))


def substitute_captures(substitute: Callable[[Any], Any]) -> None:
    """Makes the current graph use `substitute(x)` for an outer tensor, unless that is None."""
    graph = tf.compat.v1.get_default_graph()
    usual = graph.capture

    def capture(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_outer = tf.is_symbolic_tensor(tensor) and tensor.graph is not graph
        found = substitute(tensor) if is_outer else None
        return usual(tensor, *args, **kwargs) if found is None else found

    graph.capture = capture


def position(op: Any) -> int:
    """A number that grows with each op that a graph is given."""
    return op._id
