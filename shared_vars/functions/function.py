"""`function` and `explain`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distribute, functions, initial_values, keras_functions
from shared_vars.functions import capabilities, hooks, keras_calls
from shared_vars.functions.merged_call import Planner
from shared_vars.rewrite import Mode, Report, checked_mode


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
        merge: "auto", "all", or "off" for a plain `tf.function` that no strategy merges.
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
        return hooks.copy_of(fn, merge)
    return hooks.install(tf.function(fn, **tf_function_options), planner)


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Reports, for each device, what a call would merge and why it would leave the rest.

    It traces `fn`, which creates any lazily built variables, but does not run it. For a function
    that is not on the merged path, it says so and reports what `function(fn)` would merge.

    >>> w, b = tf.Variable(2.0), tf.Variable(1.0)
    >>> report = explain(function(lambda x: w * x + b, merge="all"), tf.constant(3.0))
    >>> [(device.handles_merged, device.reads_merged) for device in report.devices.values()]
    [(2, 2)]

    Args:
        fn: A `shared_vars.function`, a `tf.function`, a concrete function, a Python function, or
            a Keras model's `train_function`, `test_function` or `predict_function`.
        *args: The call's arguments, or TensorSpecs for them. Keras's functions take an iterator.
        **kwargs: Likewise.
    """
    if not callable(fn):
        hint = " Keras makes a model's functions in fit, evaluate and predict." * (fn is None)
        raise TypeError(f"fn must be callable, not {type(fn).__name__}.{hint}")
    steps = keras_functions.steps_of(fn)
    if steps is not None and len(args) + len(kwargs) == 1:
        if steps.model.run_eagerly:
            return Report(notes=("Not merged: the model is compiled with run_eagerly=True.",))
        fn, data = keras_calls.traced_call(steps, *args, *kwargs.values())
        args, kwargs = (data,), {}
    concrete = fn if functions.is_concrete(fn) else _trace(fn, args, kwargs)
    planner = hooks.planner_of(concrete)
    report = (planner or Planner("auto")).plan(concrete).report
    if planner is None:
        note = "This function runs unmerged. With shared_vars.function it would run like this:"
        return dataclasses.replace(report, notes=(note, *report.notes))
    return report


def _trace(fn: Any, args: Any, kwargs: Any) -> Any:
    traced = fn if functions.is_polymorphic(fn) else tf.function(fn)
    try:
        return initial_values.concrete_function(traced, *args, **kwargs)
    except StopIteration as error:
        raise TypeError(
            "fn raised StopIteration as it was traced, so it is a Python loop over data and not "
            "one step. Pass the tf.function that it calls, or the model's train_function itself."
        ) from error


def set_mode(fn: Any, merge: Mode) -> None:
    """Sets the mode of a tf.function or a concrete function, in place."""
    hooks.install(fn, Planner(merge))


@functools.cache
def merge_plain_functions(mode_for: Callable[[list[Any]], Mode | None]) -> None:
    """From now on, merges each new trace for whose captured handles `mode_for` gives a mode."""

    def consider(concrete: Any) -> None:
        if hooks.planner_of(concrete) is not None:
            return
        mode = mode_for([x for x in concrete.graph.external_captures if x.dtype == tf.resource])
        if mode is not None:
            set_mode(concrete, mode)

    if capabilities.missing_hook() is None:
        distribute.watch_traces(consider)
