"""The private classes and functions on which our collectives are built."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.cross_device_ops import (
    AllReduceCrossDeviceOps,
    CollectiveAllReduce,
)
from tensorflow.python.distribute.values import PerReplica
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext as in_xla

from shared_vars._tf.protos import AttrValue

__all__ = ["AllReduceCrossDeviceOps", "CollectiveAllReduce", "PerReplica", "in_xla"]


def orders_its_ops(graph: Any) -> bool:
    """Whether TensorFlow will keep this graph's uses of a resource in the order of the program."""
    return bool(graph._add_control_dependencies)


def from_caller(key: Hashable, value: Callable[[], Any], default: int) -> Any:
    """An int32 scalar that `value` gives anew whenever the outermost function is called.

    Unlike `capture_call_time_value`, it passes through conds and loops. A graph that cannot take a
    further argument gets `default`.
    """
    if tf.executing_eagerly():
        return value()
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    # The graphs that a tape builds for gradients neither order their ops nor take such arguments.
    if not (graph.building_function and orders_its_ops(graph)):
        return tf.constant(default)
    captures = graph._function_captures
    if key not in captures.by_ref_internal:
        with graph.as_default(), tf.control_dependencies(None), tf.device(None):
            argument = tf.compat.v1.placeholder(tf.int32, [], "collective_group")
        captures.add_or_replace(
            key,
            lambda: [tf.convert_to_tensor(from_caller(key, value, default))],
            argument,
            tracetype=tf.TensorSpec([], tf.int32),
            is_by_ref=True,
        )
    return captures.by_ref_internal[key]


def keep_in_graph(tensor: Any) -> None:
    """Forbids Grappler to remove the op that makes a tensor."""
    tensor.op._set_attr("_grappler_do_not_remove", AttrValue(b=True))


def avoid_nccl(extended: Any) -> None:
    """Makes a strategy's collectives use TensorFlow's ring, unless a call asks for NCCL."""
    ring = tf.distribute.experimental.CommunicationOptions(
        implementation=tf.distribute.experimental.CommunicationImplementation.RING
    )
    options = extended._communication_options = extended._communication_options.merge(ring)
    for user in (extended._collective_ops, *extended._collective_ops._launchers):
        user._options = options


def reduces_with_collectives(extended: Any, value: Any) -> bool:
    """Whether a strategy would reduce this value with collective ops."""
    choose = getattr(extended, "_get_cross_device_ops", lambda _: None)
    return isinstance(choose(value), CollectiveAllReduce)


def sums_on_host(extended: Any, value: Any) -> bool:
    """Whether a strategy would sum this value on the host, ignoring its `cross_device_ops`."""
    choose = getattr(extended, "_get_cross_device_ops", None)
    if choose is None or isinstance(choose(value), CollectiveAllReduce):
        return False
    return choose(value) is not extended._cross_device_ops
