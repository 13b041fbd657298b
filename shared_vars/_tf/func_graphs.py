"""Looks into a function's graph and the variables that it captures."""

from __future__ import annotations

import types
import weakref
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api
from tensorflow.python.distribute import distribute_utils, values
from tensorflow.python.framework import auto_control_deps, auto_control_deps_utils
from tensorflow.python.ops import resource_variable_ops

UNORDERED_RANDOM_OPS = auto_control_deps.LEGACY_RANDOM_OPS
container_of = distribute_utils.value_container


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


def called_graphs(graph: Any) -> list[Any]:
    """The graphs of the traced functions, conds and loops in a graph, at any depth."""
    traced = (x for x in graph._functions.values() if getattr(x, "function_type", None) is not None)
    return [function.graph for function in traced]


def is_stateful(op: Any) -> bool:
    return bool(op._is_stateful)


def writes(op: Any, handle: Any) -> bool:
    """Whether TensorFlow takes an op to change the resource that is one of its inputs."""
    return auto_control_deps_utils._op_writes_to_resource(handle, op)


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
