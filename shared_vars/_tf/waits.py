"""Tells from the threads' stacks whether this process is waiting in a collective.

A step is one blocking call into TensorFlow, wherever the program makes it. Looking at the stacks
finds them all, and costs a step nothing.
"""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.ops import gen_collective_ops, gen_dataset_ops, script_ops

from shared_vars._tf.called_names import names_in


def calls_in_progress() -> list[FrameType]:
    """The frame of each call into TensorFlow's runtime that may wait for another worker.

    A call keeps its frame for as long as it lasts. While this process is reading input or running
    a `py_function`, its steps are what the others wait for, and only a bare collective op counts.
    """
    # With this thread's own frame the list would be a cycle, and keep all the others alive.
    frames = [x for thread, x in sys._current_frames().items() if thread != threading.get_ident()]
    is_busy = any(map(_does_own_work, frames))
    return list(filter(_is_collective_op if is_busy else _is_in_runtime, frames))


def has_collective(call: FrameType) -> bool:
    """Whether a call from `calls_in_progress` runs a collective, or waits for a device that may."""
    if call.f_code is not execute.quick_execute.__code__:
        return True
    pending, seen = [_op_name(call)], set()
    while pending:
        name = pending.pop()
        if name.startswith("Collective"):
            return True
        if name not in seen and context.context().has_function(name):
            seen.add(name)
            try:
                nodes = context.get_function_def(name).node_def
            except tf.errors.NotFoundError:  # The call has ended, and its function is gone.
                return False
            pending += {called for node in nodes for called in names_in(node)}
    return False


def _op_name(call: FrameType) -> str:
    return tf.compat.as_str(call.f_locals["op_name"])


def _is_collective_op(frame: FrameType) -> bool:
    if frame.f_code is execute.quick_execute.__code__:
        return _op_name(frame).startswith("Collective")
    return frame.f_globals is vars(gen_collective_ops)


def _is_in_runtime(frame: FrameType) -> bool:
    return (
        frame.f_code is execute.quick_execute.__code__
        or frame.f_globals is vars(gen_collective_ops)
        # A GPU's step returns at once, and the wait comes when a result is read.
        or frame.f_code is tf.__internal__.EagerTensor._numpy.__code__
    )


def _does_own_work(frame: FrameType) -> bool:
    modules = vars(gen_dataset_ops), vars(script_ops)
    stack = traceback.walk_stack(frame)
    return any(each.f_globals is module for each, _ in stack for module in modules)
