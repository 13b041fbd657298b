"""Finds the traced call that one of Keras 3's step functions would make, without making it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf.keras_functions import Steps

_ITERATORS = (tf.data.Iterator, tf.distribute.DistributedIterator)


def traced_call(steps: Steps, data: Any) -> tuple[Any, Any]:
    """The function that Keras would call for an iterator or a list of batches, and its argument."""
    count = steps.model.steps_per_execution
    if steps.on_list is not None:
        return steps.on_list, data if isinstance(data, Sequence) else [_batch(data)] * count
    if count > 1 and isinstance(data, _ITERATORS):
        return steps.on_iterator, data
    return steps.on_batch, _batch(data)


def _batch(data: Any) -> Any:
    """A batch's specs. Only a Python iterator has to give up a batch to show them."""
    if hasattr(data, "element_spec"):
        return tf.nest.map_structure(_unless_absent, data.element_spec)
    for batch in data:
        return batch
    raise ValueError("explain needs to see a batch, but the data is empty.")


def _unless_absent(spec: Any) -> Any:
    """Keras passes None for a part that a batch lacks, such as its sample weights."""
    return None if isinstance(spec, tf.OptionalSpec) or spec.value_type is type(None) else spec
