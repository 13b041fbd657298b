"""Checks, once, that this TensorFlow has what merging relies on."""

from __future__ import annotations

import functools
import warnings

import tensorflow as tf

from shared_vars._tf import functions, kernels, runtime
from shared_vars._tf.protos import FunctionDef, NodeDef
from shared_vars.rewrite import variables

_OPS = (variables.HANDLES_OP, variables.READS_OP)


@functools.cache
def graphs() -> str | None:
    """Why graphs cannot be merged, if they cannot. It warns the first time."""
    for op in _OPS:
        if not kernels.supports(NodeDef(op=op), "CPU"):
            return _warn(f"has no kernel for {op}")
    return None


@functools.cache
def hooks() -> str | None:
    """Why traced functions cannot be given twins, if they cannot. It warns the first time."""
    hook = functions.missing_hook()
    return _warn(f"has no {hook}") if hook else None


@functools.cache
def eager_functions() -> str | None:
    """Why functions cannot be merged, if they cannot. It warns the first time."""
    if lack := graphs() or hooks():
        return lack
    with tf.init_scope():
        if problem := _probe():
            return _warn(f"cannot find an eager variable by its name ({problem})")
    return None


def _warn(lack: str) -> str:
    message = f"shared_vars runs unmerged: TensorFlow {tf.__version__} {lack}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return message


def _probe() -> str | None:
    """Reads a variable through merged ops. TensorFlow plans to stop publishing eager variables."""
    known = runtime.plain_variable(42)
    address = runtime.address(known.handle)
    if address is None:
        return "its handle does not give one"
    members = [variables.Variable("probe", known.device, *address)]
    function = FunctionDef(ret={"value": "read:values:0"})
    function.signature.name = f"shared_vars_probe_{id(known)}"
    function.signature.output_arg.add(name="value", type=address.dtype)
    function.node_def.append(variables.handles_node("handle", members))
    function.node_def.append(variables.reads_node("read", ["handle:resources:0"], members))
    try:
        (value,) = runtime.run_once(function)
    except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError) as error:
        return str(error.message)
    return None if value.numpy() == 42 else "it found another variable"
