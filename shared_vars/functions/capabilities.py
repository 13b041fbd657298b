"""Checks, once, that this TensorFlow has what merging a function relies on."""

from __future__ import annotations

import functools

import tensorflow as tf

from shared_vars import rewrite
from shared_vars._tf import functions, runtime
from shared_vars._tf.protos import FunctionDef


@functools.cache
def missing_hook() -> str | None:
    """Why calls of traced functions cannot be taken over, if so. It warns the first time."""
    hook = functions.missing_hook()
    return rewrite.warn_unmerged(f"has no {hook}") if hook else None


@functools.cache
def eager_functions() -> str | None:
    """Why functions cannot be merged, if they cannot. It warns the first time."""
    if lack := rewrite.missing_kernel() or missing_hook():
        return lack
    with tf.init_scope():
        if problem := _probe():
            return rewrite.warn_unmerged(f"cannot find an eager variable by its name ({problem})")
    return None


def _probe() -> str | None:
    """Reads an eager variable by its name, which a future TensorFlow may no longer allow."""
    known = runtime.plain_variable(42)
    address = runtime.address(known.handle)
    if address is None:
        return "its handle does not give one"
    members = [rewrite.Variable("probe", known.device, *address)]
    function = FunctionDef(ret={"value": "read:values:0"})
    function.signature.name = f"shared_vars_probe_{id(known)}"
    function.signature.output_arg.add(name="value", type=address.dtype)
    function.node_def.append(rewrite.handles_node("handle", members))
    function.node_def.append(rewrite.reads_node("read", ["handle:resources:0"], members))
    try:
        (value,) = runtime.run_once(function)
    except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError) as error:
        return str(error.message)
    return None if value.numpy() == 42 else "it found another variable"
