"""The batch from which Keras 3 builds a model before its first step.

Left alone, Keras averages the replicas' shares to get one, which works only for dense numbers of
one shape. It needs nothing but shapes and dtypes, so it is given the first replica's share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, keras_trainer
from shared_vars._tf.classes import wrap_method


def peek(
    strategy: Any, caller: keras_trainer.Caller, dataset: Any, iterate: Callable[[Any], Any]
) -> Iterator[Any]:
    """What Keras iterates over in place of `iterate(dataset)`: one plain batch."""
    read_ahead = keras_trainer.batches_read_ahead(caller.data_adapter)
    needed = keras_trainer.needs_batch(caller.model)
    if read_ahead is None:
        # Also when no batch is needed: each iterator moves a seeded shuffle on to its next order.
        batches = iterate(dataset)
    elif needed:
        # A generator cannot start again, so all that an iterator prefetched from it would be lost.
        batches = iterate(strategy.experimental_distribute_dataset(read_ahead))
    if not needed:
        return iter([None])
    share = tf.nest.map_structure(_stand_in, distribute.select(0, next(batches)))
    if any(map(_is_composite, tf.nest.flatten(share))):
        build_from_composites(caller.model)
    return iter([share])


def build_from_composites(model: Any) -> None:
    """Lets the model be built from ragged and sparse tensors, which Keras would take for dense."""
    wrap_method(model, "_symbolic_build", _symbolic_build)


def _symbolic_build(model: Any, stock: Any, iterator: Any = None, data_batch: Any = None) -> None:
    if not any(map(_is_composite, tf.nest.flatten(data_batch))):
        return stock(iterator=iterator, data_batch=data_batch)

    def symbolic(value: Any) -> Any:
        return None if value is None else tf.identity(value)

    return keras_trainer.build_from(model, lambda: tf.nest.map_structure(symbolic, data_batch))


def _stand_in(value: Any) -> Any:
    if isinstance(value, tf.Tensor) and value.shape[:1] == [0]:
        # A worker's first share can be empty, and some layers cannot infer shapes from no rows.
        return tf.zeros([1, *value.shape[1:]], value.dtype)
    return value


def _is_composite(value: Any) -> bool:
    return isinstance(value, (tf.RaggedTensor, tf.SparseTensor))
