"""Checks, once, that this TensorFlow has the merged ops."""

from __future__ import annotations

import functools
import warnings

import tensorflow as tf

from shared_vars._tf import kernels
from shared_vars._tf.protos import NodeDef
from shared_vars.rewrite import variables

_OPS = (variables.HANDLES_OP, variables.READS_OP)


@functools.cache
def missing_kernel() -> str | None:
    """Why nothing can be merged, if nothing can. It warns the first time."""
    for op in _OPS:
        if not kernels.supports(NodeDef(op=op), "CPU"):
            return warn_unmerged(f"has no kernel for {op}")
    return None


def warn_unmerged(lack: str) -> str:
    """Warns of what this TensorFlow lacks, and returns the warning's text."""
    message = f"shared_vars runs unmerged: TensorFlow {tf.__version__} {lack}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return message
