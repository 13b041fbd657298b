"""`function` and `explain`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, functions, initial_values
from shared_vars.functions import capabilities
from shared_vars.functions.merged_call import Planner
from shared_vars.rewrite.merge_report import Report
from shared_vars.rewrite.options import Mode, checked_mode


@autograph.unconverted
def function(fn: Any = None, *, merge: Mode = "auto", **tf_function_options: Any) -> Any:
    """`tf.function`, with eager calls on the merged path.

    Tapes, enclosing traces and exports get the function as TensorFlow traced it.

    >>> w, b = tf.Variable(2.0), tf.Variable(1.0)
    >>> @function
    ... def line(x):
    ...     return w * x + b
    >>> float(line(tf.constant(3.0)))
    7.0

    Args:
        fn: A Python function, a `tf.function` or a concrete function; it is not changed. Without
            one, the result is a decorator.
        merge: "auto", "all" or "off".
        **tf_function_options: As for `tf.function`. They override those of an existing one.
    """
    planner = Planner(checked_mode(merge))
    if fn is None:
        return functools.partial(function, merge=merge, **tf_function_options)
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}.")
    if functions.is_concrete(fn) and tf_function_options:
        raise TypeError(
            f"A concrete function is already traced, so {', '.join(tf_function_options)} cannot "
            "apply. Pass the Python function or the tf.function instead."
        )
    if functions.is_polymorphic(fn) and tf_function_options:
        fn, tf_function_options = (
            fn.python_function,
            {**functions.options_of(fn), **tf_function_options},
        )
    elif functions.is_polymorphic(fn) or functions.is_concrete(fn):
        return functions.attached_copy(fn, planner)
    return functions.attach(tf.function(fn, **tf_function_options), planner)


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Reports, for each device, what a call would merge and why it would leave the rest.

    It traces `fn`, which creates any lazily built variables, but does not run it. For a function
    that is not on the merged path, it says so and reports what `function(fn)` would merge.

    >>> w, b = tf.Variable(2.0), tf.Variable(1.0)
    >>> report = explain(function(lambda x: w * x + b, merge="all"), tf.constant(3.0))
    >>> [(device.handles_merged, device.reads_merged) for device in report.devices.values()]
    [(2, 2)]

    Args:
        fn: A `shared_vars.function`, a `tf.function`, a concrete function or a Python function.
        *args: The call's arguments, or TensorSpecs for them.
        **kwargs: Likewise.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}.")
    if not functions.is_concrete(fn):
        traced = fn if functions.is_polymorphic(fn) else tf.function(fn)
        fn = initial_values.concrete_function(traced, *args, **kwargs)
    planner = functions.planner_of(fn)
    report = (planner or Planner("auto")).plan(fn).report
    if planner is None:
        note = "This function runs unmerged. With shared_vars.function it would run like this:"
        return dataclasses.replace(report, notes=(note, *report.notes))
    return report


def adopt(fn: Any, merge: Mode) -> None:
    """Puts a tf.function or a concrete function on the merged path, in place."""
    functions.attach(fn, Planner(merge))


@functools.cache
def merge_plain_functions(mode_for: Callable[[list[Any]], Mode | None]) -> None:
    """From now on, merges each new trace for whose captured handles `mode_for` gives a mode."""

    def consider(concrete: Any) -> None:
        mode = mode_for([x for x in concrete.graph.external_captures if x.dtype == tf.resource])
        if mode is not None:
            adopt(concrete, mode)

    if capabilities.hooks() is None:
        functions.on_every_trace(consider)
