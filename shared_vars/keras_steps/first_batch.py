"""Whether Keras 3 builds a model before its first step, and from which batch.

With no strategy, the first step builds what it uses. Under one, Keras builds everything beforehand,
by calling the model on one share with `training=False`. That gives other variables if the step
changes the batch, or trains other weights. So we skip it, unless something needs it.

Keras then averages the replicas' shares to get a batch, which works only for dense numbers of one
shape. It needs nothing but shapes and dtypes, so it is given the first replica's share.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, keras_trainer
from shared_vars._tf.classes import wrap_method
from shared_vars.keras_steps import building
from shared_vars.settings import settings_of


def peek(caller: keras_trainer.Caller, dataset: Any) -> Iterator[Any]:
    """What Keras iterates over in place of a distributed dataset: one plain batch, or None."""
    if not _builds_early(caller.model):
        return iter([None])
    read_ahead = keras_trainer.batches_read_ahead(caller.data_adapter)
    needed = keras_trainer.needs_batch(caller.model)
    if read_ahead is None:
        batches = dataset.iterate_on_host()  # Like Keras's, it moves a seeded shuffle on.
    elif needed:
        # A generator cannot start again, so all that an iterator prefetched from it would be lost.
        strategy = caller.model.distribute_strategy
        batches = strategy.experimental_distribute_dataset(read_ahead).iterate_on_host()
    if not needed:
        return iter([None])
    return iter([tf.nest.map_structure(_stand_in, distribute.select(0, next(batches)))])


def build_from_any_batch(model: Any) -> None:
    """Lets the model be built by its step, or from ragged and sparse tensors."""
    wrap_method(model, "_symbolic_build", _symbolic_build)


def _builds_early(model: Any) -> bool:
    """True for TensorFlow's own numbers, and where `BackupAndRestore` would refuse the model."""
    if not getattr(settings_of(model.distribute_strategy), "like_one_device", False):
        return True
    return not model.built and keras_trainer.is_backed_up(model)


def _symbolic_build(model: Any, stock: Any, iterator: Any = None, data_batch: Any = None) -> None:
    if not _builds_early(model):
        building.leave_to_first_step(model)
    elif any(map(_is_composite, tf.nest.flatten(data_batch))):
        keras_trainer.build_from(model, lambda: tf.nest.map_structure(_symbolic, data_batch))
    else:
        stock(iterator=iterator, data_batch=data_batch)


def _symbolic(value: Any) -> Any:
    return None if value is None else tf.identity(value)


def _stand_in(value: Any) -> Any:
    if isinstance(value, tf.Tensor) and value.shape[:1] == [0]:
        # A worker's first share can be empty, and some layers cannot infer shapes from no rows.
        return tf.zeros([1, *value.shape[1:]], value.dtype)
    return value


def _is_composite(value: Any) -> bool:
    return isinstance(value, (tf.RaggedTensor, tf.SparseTensor))
