"""Private parts of the way in which Keras 3 reads arrays. Keras is imported only by callers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def positional_names(model: Any, name: str) -> list[str]:
    """Those of the model's method, if it is Keras's own and no `keras.distribution` has a say."""
    import keras

    method = getattr(type(model), name)
    if method is not getattr(keras.Model, name) or keras.distribution.distribution() is not None:
        return []
    return inspect.getfullargspec(inspect.unwrap(method)).args[1:]


def adapter_for(
    arrays: Any, batch_size: Any, steps: Any, distribute: Callable[[Any, int], Any]
) -> Any:
    """What Keras makes of (x, y, sample_weight), in a form that its loops take as `x`.

    Keras checks and converts the arrays as ever. It then reads the distributed dataset that
    `distribute` makes from them and the size of a batch, and builds no `tf.data` pipeline.
    """
    from keras.src import tree
    from keras.src.trainers.data_adapters import array_data_adapter, array_slicing

    adapter = array_data_adapter.ArrayDataAdapter(*arrays, batch_size=batch_size, steps=steps)
    converted = array_slicing.convert_to_sliceable(adapter._inputs, target_backend="tensorflow")
    dataset = distribute(tree.lists_to_tuples(converted), adapter._batch_size)
    adapter.get_tf_dataset = lambda: dataset
    return adapter
