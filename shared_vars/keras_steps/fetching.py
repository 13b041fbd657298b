"""Gives a Keras step its batches from Python, where Keras would fetch them inside a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_arrays
from shared_vars._tf.classes import wrap_method
from shared_vars.input import arrays
from shared_vars.input.iterators import Present
from shared_vars.keras_steps import first_batch
from shared_vars.settings import settings_of


def slice_arrays(model: Any) -> None:
    """Has a Keras 3 model's `evaluate` and `predict` read NumPy arrays without `tf.data`."""
    wrap_method(model, "evaluate", _evaluate)
    wrap_method(model, "predict", _predict)


def _evaluate(model: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _on_slices(model, "evaluate", stock, args, kwargs)


def _predict(model: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _on_slices(model, "predict", stock, args, kwargs)


def _on_slices(model: Any, name: str, stock: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls Keras's method, with its arrays in an adapter if we can slice them."""
    strategy = model.distribute_strategy
    names = keras_arrays.positional_names(model, name)
    given = {**dict(zip(names, args)), **kwargs}
    data = [given.get(key) for key in ("x", "y", "sample_weight")]
    while data[1:] and data[-1] is None:
        data.pop()
    if (
        not names
        or len(given) != len(args) + len(kwargs)  # Keras has the error for such a call.
        or any(key.startswith("_") for key in given)  # It is a validation, with its own pipeline.
        or settings_of(strategy) is None
        or not arrays.can_slice(strategy, tf.nest.flatten(data))
    ):
        return stock(*args, **kwargs)
    distribute = functools.partial(arrays.SlicedArrays, strategy, first_batch.peek)
    adapter = keras_arrays.adapter_for(
        data, given.get("batch_size"), given.get("steps"), distribute
    )
    return stock(**{**given, "x": adapter})


def step_on_iterator(step: Callable[[Any], Any], iterator: Any, steps: int) -> Any:
    """Runs up to `steps` steps, and returns the last one's logs in an Optional, as Keras does."""
    logs = step(iterator.get_next()) if steps == 1 else None
    for _ in range(0 if logs is not None else steps):
        batch = iterator.get_next_as_optional()
        if not batch.has_value():
            break
        logs = step(without_optionals(batch.get_value()))
    return tf.experimental.Optional.empty(None) if logs is None else Present(logs)


def joined(predictions: Sequence[Any]) -> Any:
    """The predictions for several batches, as those for one."""
    return tf.nest.map_structure(_concat, *predictions) if predictions[1:] else predictions[0]


def without_optionals(data: Any) -> Any:
    """Keras takes an Optional in a batch for None."""
    return tf.nest.map_structure(
        lambda x: None if isinstance(x, tf.experimental.Optional) else x, data
    )


def _concat(*tensors: Any) -> Any:
    is_sparse = isinstance(tensors[0], tf.SparseTensor)
    return tf.sparse.concat(0, list(tensors)) if is_sparse else tf.concat(tensors, 0)
