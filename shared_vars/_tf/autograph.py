"""AutoGraph's source maps and markers."""

from __future__ import annotations

import threading
from typing import Any, TypeVar

from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api
from tensorflow.python.eager import context
from tensorflow.python.util import tf_stack

F = TypeVar("F")


def original_line(file: str, line: int, function: str) -> tuple[str, int, str]:
    """Where a line of the code that AutoGraph is now running was written."""
    mapper = tf_stack._source_mapper_stacks[threading.get_ident()][-1]
    return mapper.get_effective_source_map().get((file, line), (file, line, function))


def unconverted(fn: F) -> F:
    """Keeps AutoGraph out of `fn`. Unlike `do_not_convert`, it stays on for what `fn` calls."""
    return api.autograph_artifact(fn)


def converted(fn: Any) -> Any:
    """`fn` as AutoGraph would run it if the code being traced called it."""
    return api.tf_convert(fn, ag_ctx.control_status_ctx())


def converted_if_traced(fn: Any) -> Any:
    """`fn` as AutoGraph would have run it, had a wrapper of ours not come between."""
    return fn if context.executing_eagerly() else converted(fn)


def always_converted(fn: Any) -> Any:
    """`fn` as a tf.function would run it, whatever the code being traced has asked for."""
    return api.tf_convert(fn, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED), user_requested=True)
