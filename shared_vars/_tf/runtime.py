"""The eager runtime's function library and resource handles."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.ops import resource_variable_ops

_HANDLE = re.compile(r'name="(.*)", device=".*", container="(.*)", type="[^"]*tensorflow::Var"')


class Address(NamedTuple):
    """Where a variable is published in its device's resource manager, and what it holds."""

    container: str
    name: str
    dtype: int
    shape: tuple[int | None, ...] | None


def address(handle: Any) -> Address | None:
    """The address in a local eager handle, or None if it is not a variable's."""
    found = _HANDLE.search(handle._summarize_value())
    data = getattr(handle, "_handle_data", None)
    if found is None or data is None or not data.shape_and_type:
        return None
    shape = tf.TensorShape(data.shape_and_type[0].shape)
    dims = None if shape.rank is None else tuple(shape.as_list())
    return Address(found[2], found[1], data.shape_and_type[0].dtype, dims)


def is_packed(handle: Any) -> bool:
    return bool(handle.is_packed)


def local_devices() -> frozenset[str]:
    """The full names of this process's own devices."""
    with tf.init_scope(), tf.device(None):
        task = tf.constant(0).device.partition("/device:")[0]
    return frozenset(name for name in context.context().devices() if name.startswith(task + "/"))


def plain_variable(value: Any, device: str = "CPU:0", **arguments: Any) -> Any:
    """A variable on one device that no creator or strategy sees. By default it is not trainable."""
    with tf.device(None), tf.device(device):
        return resource_variable_ops.ResourceVariable(value, **{"trainable": False, **arguments})


def initial_tensor(arguments: dict[str, Any]) -> tf.Tensor:
    """The first value of the variable that a creator is asked to make."""
    value = arguments["initial_value"]
    value = value() if callable(value) else value
    if isinstance(value, tf.__internal__.tracking.CheckpointInitialValue):
        value = value.wrapped_value
    return tf.convert_to_tensor(value, arguments.get("dtype"))


def assign_here(variable: Any, value: Any) -> None:
    """Sets the current device's copy alone, whatever the variable's aggregation."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def auto_clustering() -> bool:
    """Whether XLA picks clusters of ops to compile by itself."""
    flag = re.search(r"--tf_xla_auto_jit=(\S+)", os.environ.get("TF_XLA_FLAGS", ""))
    return bool(tf.config.optimizer.get_jit()) or (flag is not None and flag[1] not in ("0", "-1"))


def runs_at_once() -> bool:
    """Whether a call made now runs before it returns, with nothing tracing or recording it."""
    runtime = context.context()
    return (
        runtime.executing_eagerly()
        and not record.could_possibly_record()
        and not tf.compat.v1.get_default_graph().building_function
        and not runtime.is_async()
    )


def is_async() -> bool:
    """Whether eager calls are queued, and return before they have run."""
    return bool(context.context().is_async())


def wait() -> None:
    """Blocks until this thread's queued calls have run."""
    context.context().executor.wait()


def definition(name: str) -> Any:
    """The FunctionDef registered under a name, or None."""
    runtime = context.context()
    return runtime.get_function_def(name) if runtime.has_function(name) else None


class Registered(atomic_function.AtomicFunction):
    """A FunctionDef that stays in the runtime's library for as long as this object lives.

    It takes its outputs' structure, and the source lines in its errors, from `like`.
    """

    def __init__(self, function_def: Any, like: Any, callees: Sequence[Any] = ()) -> None:
        runtime = context.context()
        runtime.add_function_def(function_def)
        super().__init__(
            function_def.signature.name,
            runtime,
            like.function_type,
            [*like.children, *callees],
            like.call_options,
        )
        self._like = like
        self._cached_definition = function_def
        self._options: Any = None

    @property
    def graph_debug_info(self) -> Any:
        return self._like.graph_debug_info

    def skip_grappler(self) -> None:
        """TensorFlow skips Grappler for a compiled function, so a caller of one must as well."""
        config = tf.compat.v1.ConfigProto()
        config.CopyFrom(context.context().config)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._options = context.FunctionCallOptions(config_proto=config)

    def run(self, inputs: Sequence[Any]) -> Any:
        if self._options is None:
            return self.call_preflattened(inputs)
        runtime = context.context()
        usual, runtime.function_call_options = runtime.function_call_options, self._options
        try:
            return self.call_preflattened(inputs)
        finally:
            runtime.function_call_options = usual


def run_once(function_def: Any) -> list[Any]:
    """Runs a FunctionDef that takes no arguments."""
    runtime, signature = context.context(), function_def.signature
    runtime.add_function_def(function_def)
    try:
        return runtime.call_function(signature.name.encode(), [], len(signature.output_arg))
    finally:
        runtime.remove_function(signature.name)


# These modules tell variables apart by their handles, and run no op on them.
_IDENTIFY_BY_HANDLE = (
    "shared_vars.",
    "tensorflow.python.eager.",
    "tensorflow.python.framework.",
    "tensorflow.python.ops.custom_gradient",
    "tensorflow.python.ops.gradients_util",
)


def is_asked_for_identity() -> bool:
    """In a `handle` property, whether the caller only wants to know which variable this is."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("handle", "__getattr__"):  # Keras's wrappers pass it on.
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_IDENTIFY_BY_HANDLE)
