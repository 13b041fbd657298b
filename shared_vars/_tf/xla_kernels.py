"""Asks TensorFlow which devices XLA compiles for, and which ops it has kernels for."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from shared_vars._tf import kernels
from shared_vars._tf.protos import NodeDef


@functools.cache
def has_compiler(device_type: str) -> bool:
    """A plugin's devices, such as Apple's, can be called "GPU" though XLA knows nothing of them."""
    runtime = context.context()
    runtime.list_physical_devices()
    if device_type == "GPU" and any(x.device_type == "GPU" for x in runtime._pluggable_devices):
        return False
    with tf.init_scope(), tf.device("CPU:0"):  # The first function to run registers XLA's kernels.
        tf.function(lambda: tf.zeros([]), autograph=False, jit_compile=False)()
    return has_kernel(NodeDef(op="NoOp"), device_type)


def has_kernel(node: Any, device_type: str) -> bool:
    """Whether XLA has a kernel for a NodeDef's op and dtypes. Call `has_compiler` first."""
    return kernels.supports(node, f"XLA_{device_type}_JIT")
