"""Asks TensorFlow which devices XLA compiles for, and which ops it has kernels for."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels


@functools.cache
def has_compiler(device_type: str) -> bool:
    """A plugin's devices, such as Apple's, can be called "GPU" though XLA knows nothing of them."""
    runtime = context.context()
    runtime.list_physical_devices()
    if device_type == "GPU" and any(x.device_type == "GPU" for x in runtime._pluggable_devices):
        return False
    with tf.init_scope(), tf.device("CPU:0"):  # The first function to run registers XLA's kernels.
        tf.function(lambda: tf.zeros([]), autograph=False, jit_compile=False)()
    return bool(_constraints("NoOp", device_type))


def has_kernel(node: Any, device_type: str) -> bool:
    """Whether XLA has a kernel for a NodeDef's op and dtypes. Call `has_compiler` first."""
    return any(
        all(allowed.issuperset(_dtypes(node, name)) for name, allowed in kernel.items())
        for kernel in _constraints(node.op, device_type)
    )


@functools.cache
def _constraints(op: str, device_type: str) -> list[dict[str, frozenset[int]]]:
    return [
        {rule.name: frozenset(rule.allowed_values.list.type) for rule in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
        if kernel.device_type == f"XLA_{device_type}_JIT"
    ]


def _dtypes(node: Any, name: str) -> list[int]:
    value = node.attr.get(name)
    return [] if value is None else [value.type] if value.type else list(value.list.type)
