# ruff: noqa: SLF001
"""Handles without a value, by which tapes and graphs know a sharded variable."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import tensorflow as tf

from shared_vars._tf import runtime
from shared_vars._tf.internals import (
    auto_control_deps_utils,
    context,
    control_flow_v2_func_graphs,
    record,
    resource_variable_ops,
)
from shared_vars._tf.protos import AttrValue
from shared_vars.variables import one_device


def new_anchor(variable: Any, host: str) -> Any:
    """A handle that claims the variable's shape and dtype.

    The gradient of a cond or a loop asks a handle for its shape when it runs. So this one holds a
    byte for each element, in host memory that nothing ever touches.
    """
    with tf.device(host):
        unset = tf.raw_ops.Empty(shape=list(variable.shape), dtype=tf.uint8)
        handle = runtime.plain_variable(unset, host).handle
        like = resource_variable_ops.UninitializedVariable(shape=unset.shape, dtype=variable.dtype)
    handle._handle_data = like.handle._handle_data
    link(handle, variable)
    return handle


def link(handle: Any, variable: Any) -> None:
    handle._sharded_variable = weakref.ref(variable)


def is_left_to_partitioner(strategy: Any) -> bool:
    """Whether only the partitioner will see the current graph, so that ops may use an anchor.

    That is not certain in a nested tf.function, whose trace outlives the step's.
    """
    if not one_device.is_tracing(strategy):
        return False
    graph = tf.compat.v1.get_default_graph()
    while isinstance(graph, control_flow_v2_func_graphs.ControlFlowFuncGraph):
        graph = graph.outer_graph
    outer = getattr(graph, "outer_graph", None)
    return outer is not None and one_device.current() not in outer._distribution_strategy_stack


def variable_of(handle: Any) -> Any:
    """The variable whose anchor or shard has this handle, or None."""
    owner = getattr(handle, "_sharded_variable", None)
    return owner and owner()


def read_from(anchor: Any, value: tf.Tensor, ids: tf.Tensor | None = None) -> tf.Tensor:
    """`value`, with the gradient of a read of the anchor, or of a lookup of these `ids` in it.

    `tf.custom_gradient` would keep each graph, and so the shards, until the process ends.
    """
    if not tf.executing_eagerly():
        graph = tf.compat.v1.get_default_graph()
        with record.stop_recording(), graph.gradient_override_map({"IdentityN": _gradient_name()}):
            # An op that takes the anchor runs on the host. It is given a scalar in place of the
            # value, which would be copied there.
            with tf.device(anchor.device):
                bridge = tf.identity_n([_of_any_shape(value.dtype), anchor])[0]
            value = tf.identity_n([value, bridge] if ids is None else [value, bridge, ids])[0]
        # TensorFlow would take that op for a write, and run it before each later read.
        read_only = AttrValue(list=AttrValue.ListValue(i=[1]))
        bridge.op._set_attr(auto_control_deps_utils.READ_ONLY_RESOURCE_INPUTS_ATTR, read_only)
    record.record_operation("ShardedRead", [value], [anchor], lambda x: [_gradient(x, anchor, ids)])
    return value


def _of_any_shape(dtype: tf.DType) -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(tf.zeros([], dtype), None)


def _gradient(gradient: Any, anchor: Any, ids: tf.Tensor | None) -> Any:
    if ids is None:
        return gradient
    shape = resource_variable_ops.get_eager_safe_handle_data(anchor).shape_and_type[0].shape
    lengths = tf.TensorShape(shape).as_list()
    values = tf.reshape(gradient, [-1, *lengths[1:]])
    return tf.IndexedSlices(values, tf.reshape(ids, [-1]), tf.constant(lengths))


@functools.cache
def _gradient_name() -> str:
    @tf.RegisterGradient("SharedVarsShardedRead")
    def of_op(op: Any, gradient: Any, *_: Any) -> list[Any]:
        if len(op.inputs) == 2:
            return [None, gradient]
        _, bridge, ids = op.inputs
        return [None, _gradient(gradient, bridge.op.inputs[1], ids), None]

    return "SharedVarsShardedRead"


def is_eager_without_device() -> bool:
    """Whether an op would run now, on a device of TensorFlow's choice."""
    return tf.executing_eagerly() and context.context().device_spec.device_type is None
