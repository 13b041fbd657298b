"""Gives a Keras step its batches from Python, where Keras would fetch them inside a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars.input.hooks import Present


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
