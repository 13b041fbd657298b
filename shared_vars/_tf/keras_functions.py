"""The traced steps behind Keras's `train_function`, `test_function` and `predict_function`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from shared_vars._tf import autograph, functions


class Steps(NamedTuple):
    """What one of those functions calls. With `run_eagerly`, these are Python functions."""

    model: Any
    on_batch: Any = None  # Takes one batch.
    on_iterator: Any = None  # Takes an iterator, for `steps_per_execution` batches.
    on_list: Any = None  # Takes a list of that many batches. It is all that prediction has.


def steps_of(fn: Any) -> Steps | None:
    """The steps behind `fn`, if it is one of those functions. Keras keeps them in closures."""
    fn = _traced_or_innermost(fn)
    python_function = inspect.unwrap(fn)
    if not (
        inspect.isfunction(python_function)
        and python_function.__module__ == "keras.src.backend.tensorflow.trainer"
    ):
        return None
    closure = _closure(python_function)
    if "multi_step_on_iterator" in closure:
        on_batch = _traced_or_innermost(closure["one_step_on_data"])
        return Steps(closure["self"], on_batch, closure["multi_step_on_iterator"])
    if "make_predict_function" in python_function.__qualname__:
        inner = closure.get("one_step_on_data_distributed", python_function)
        return Steps(_closure(inner)["self"], on_list=fn)
    return None


def is_made_by_tf_keras(function: Any) -> bool:
    """Whether a tf.function is one of a tf_keras model's own three."""
    return function.python_function.__module__ == "tf_keras.src.engine.training"


def counted_step(model: Any, name: str) -> Callable[[Any], Any]:
    """A tf_keras model's step, with the count of steps that its callbacks read."""
    counter = getattr(model, f"_{name.removesuffix('_step')}_counter")

    def step(data: Any) -> Any:
        results = autograph.always_converted(getattr(model, name))(data)
        counter.assign_add(1)
        return results

    return autograph.unconverted(step)


def legacy_steps_per_execution(model: Any) -> int:
    """tf_keras lowers it for the last execution of an epoch."""
    return 1 if model._steps_per_execution is None else int(model._steps_per_execution.numpy())


def _traced_or_innermost(fn: Any) -> Any:
    return inspect.unwrap(fn, stop=functions.is_polymorphic)


def _closure(fn: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(inspect.unwrap(fn)).nonlocals)
