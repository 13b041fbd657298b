"""The batch from which Keras 3 builds a model before its first step.

Left alone, Keras averages the replicas' shares to get one, which works only for dense numbers of
one shape. It needs nothing but shapes and dtypes, so it is given the first replica's share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, distributed_input, keras_trainer
from shared_vars._tf.classes import wrap_method
from shared_vars.settings import settings_of


def peek(
    strategy: Any, caller: keras_trainer.Caller, dataset: Any, iterate: Callable[[Any], Any]
) -> Iterator[Any]:
    """What Keras iterates over in place of `iterate(dataset)`: one plain batch.

    One device does not peek, and each iterator moves a seeded shuffle on to its next order. So the
    batch is made up if the dataset's type says enough, unless TensorFlow's own numbers are wanted.
    """
    read_ahead = keras_trainer.batches_read_ahead(caller.data_adapter)
    needed = keras_trainer.needs_batch(caller.model)
    like_one_device = getattr(settings_of(strategy), "like_one_device", False)
    if like_one_device and needed:
        specs = tf.nest.map_structure(distributed_input.first_spec, dataset.element_spec)
        if all(map(_says_enough, tf.nest.flatten(specs))):
            rows = next(iter(keras_trainer.declared_batch_sizes(caller.model)), None)
            return iter([tf.nest.map_structure(lambda spec: _made_up(spec, rows), specs)])
    if read_ahead is None and (needed or not like_one_device):
        batches = iterate(dataset)
    elif needed:
        # A generator cannot start again, so all that an iterator prefetched from it would be lost.
        batches = iterate(strategy.experimental_distribute_dataset(read_ahead))
    if not needed:
        return iter([None])
    return iter([tf.nest.map_structure(_stand_in, distribute.select(0, next(batches)))])


def build_from_any_batch(model: Any) -> None:
    """Lets the model be built from ragged and sparse tensors, or by a step of its own."""
    wrap_method(model, "_symbolic_build", _symbolic_build)


def _symbolic_build(model: Any, stock: Any, iterator: Any = None, data_batch: Any = None) -> None:
    """Under a strategy, Keras builds a model early, by calling it on a share's first part.

    That need not work: a step of the user's may use its batch in any way, and a stateful layer
    needs the whole batch's size. The step then builds what it uses, as it does on one device, and
    raises any error that is the model's own.
    """
    can_wait = getattr(settings_of(model.distribute_strategy), "like_one_device", False)
    if can_wait and keras_trainer.is_built_by_its_step(model):
        return None
    try:
        if not any(map(_is_composite, tf.nest.flatten(data_batch))):
            return stock(iterator=iterator, data_batch=data_batch)
        return keras_trainer.build_from(model, lambda: tf.nest.map_structure(_symbolic, data_batch))
    except Exception:
        if not can_wait:
            raise


def _says_enough(spec: Any) -> bool:
    if spec.value_type is type(None):
        return True
    return (
        isinstance(spec, tf.TensorSpec)
        and bool(spec.shape.rank)
        and spec.shape[1:].is_fully_defined()
    )


def _made_up(spec: Any, rows: int | None) -> Any:
    if spec.value_type is type(None):
        return None
    return tf.zeros([rows or spec.shape[0] or 1, *spec.shape[1:]], spec.dtype)


def _symbolic(value: Any) -> Any:
    return None if value is None else tf.identity(value)


def _stand_in(value: Any) -> Any:
    if isinstance(value, tf.Tensor) and value.shape[:1] == [0]:
        # A worker's first share can be empty, and some layers cannot infer shapes from no rows.
        return tf.zeros([1, *value.shape[1:]], value.dtype)
    return value


def _is_composite(value: Any) -> bool:
    return isinstance(value, (tf.RaggedTensor, tf.SparseTensor))
