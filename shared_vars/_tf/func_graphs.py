"""Traces a function by hand, and looks into its graph and the variables that it captures."""

from __future__ import annotations

import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api
from tensorflow.python.distribute import distribute_utils, values, values_util
from tensorflow.python.framework import auto_control_deps, auto_control_deps_utils, func_graph
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops import resource_variable_ops

from shared_vars._tf import distribute

UNORDERED_RANDOM_OPS = auto_control_deps.LEGACY_RANDOM_OPS
container_of = distribute_utils.value_container


def is_picking_own_part(frame: Any) -> bool:
    """Whether it is `tf.distribute` that asks for a replica's index, to pick a variable's copy."""
    if frame.f_code is values_util.get_current_replica_id_as_int.__code__:
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("tensorflow.python.distribute.")


def caller_frame() -> Any:
    """The frame that called the caller of this function."""
    return sys._getframe(2)


def without_autograph(fn: Any) -> Any:
    """The callable inside the wrappers that `run` and AutoGraph put around it."""
    while isinstance(fn, types.FunctionType) and fn.__globals__ is vars(api):
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or ()))
        inner = cells.get("func") or cells.get("f")
        if inner is None:
            break
        fn = inner.cell_contents
    return fn


def variable_of(handle: Any) -> Any:
    """The distributed variable that has a copy with this handle, or None if that is not known."""
    owner = getattr(handle, "_distributed_container", None) or getattr(handle, "_copy_of", None)
    return owner and owner()


def link_handles(variable: Any) -> None:
    """Lets `variable_of` find `variable`.

    TensorFlow leaves no link on the handles of a variable that is loaded or made in a function.
    """
    if isinstance(variable, values.DistributedVariable):
        for copy in variable.values:
            if hasattr(copy, "_distributed_container"):
                copy.handle._copy_of = weakref.ref(variable)


def ordering_tokens(extended: Any) -> list[Any]:
    """The variable by which each device keeps its collectives in order."""
    return [each._ordering_token for each in distribute.collective_ops(extended)._launchers]


class _Graph(func_graph.FuncGraph):
    """Keeps the caller's constant integers constant, since static shapes follow from them."""

    def _capture_helper(self, tensor: Any, name: str) -> Any:
        value = tf.get_static_value(tensor) if tensor.dtype.is_integer else None
        if value is None:
            return super()._capture_helper(tensor, name)
        with self.as_default(), self.control_dependencies(None):
            return tf.constant(value, tensor.dtype)


def trace(name: str, body: Callable[[], Sequence[Any]]) -> Any:
    """The FuncGraph of `body`, whose inputs are all captures. It inherits no device."""
    with tf.compat.v1.get_default_graph().device(None):
        return func_graph.func_graph_from_py_func(name, body, (), {}, func_graph=_Graph(name))


def abandon_trace(error: BaseException) -> None:
    """Lets the next trace start afresh what this error has interrupted.

    A tf.function may then make variables again. A `build` runs again, though a Keras object that
    starts with `super().build` counts as built before it has made its first variable.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is tf.__internal__.function.Function._initialize.__code__:
            function = frame.f_locals["self"]
            function._created_variables = function._variable_creation_config = None
        elif frame.f_code.co_name in ("build", "tf__build"):  # AutoGraph adds the prefix.
            owner = frame.f_locals.get("self")
            if getattr(owner, "built", False):
                vars(owner)["built"] = False


def operations(graph: Any) -> Iterator[Any]:
    """The ops of a graph and of every function in its library."""
    yield from graph.get_operations()
    for function in list(graph._functions.values()):
        if getattr(function, "function_type", True) is not None:
            body = function.graph
        else:  # A stage of a partitioned graph has only its definition.
            with graph.as_default():
                body = function_def_to_graph(function.definition)
        yield from body.get_operations()


def is_stateful(op: Any) -> bool:
    return bool(op._is_stateful)


def clear_device(op: Any) -> None:
    op._set_device_from_string("")


def writes(op: Any, handle: Any) -> bool:
    """Whether TensorFlow takes an op to change the resource that is one of its inputs."""
    return auto_control_deps_utils._op_writes_to_resource(handle, op)


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def copy_handle_data(source: Any, target: Any) -> None:
    resource_variable_ops.handle_data_util.copy_handle_data(source, target)


def watch(variable: Any) -> None:
    """Tells the enclosing functions that they use a variable, so that tapes can watch it."""
    resource_variable_ops.variable_accessed(variable)


def uncompiled(fn: Any) -> Any:
    """The callable inside `run`'s wrappers, and inside a tf.function that XLA is to compile."""
    fn = without_autograph(fn)
    is_compiled = isinstance(fn, tf.__internal__.function.Function) and fn._jit_compile
    return fn.python_function if is_compiled else fn
