# ruff: noqa: SLF001
"""Keeps a Keras 3 variable from putting all of its sharded value on one device."""

from __future__ import annotations

import copyreg
import functools
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_owners
from shared_vars._tf.classes import added, is_wrapped, mix_in, wrap_method
from shared_vars._tf.internals import dispatch
from shared_vars.variables import anchors, one_device


def add_weights_in_scope(layer: Any, strategy: Any) -> None:
    """Has the strategy make the weights that a layer with sharded ones adds outside every scope.

    `quantize` would otherwise put each new kernel on the first device. Keras makes some weights
    only once an outer layer has been traced, so this covers the layers inside `layer` too.
    """

    def add_weight(_: Any, add: Any, /, *args: Any, **kwargs: Any) -> Any:
        with one_device.scope_unless_in_one(strategy):
            return add(*args, **kwargs)

    for each in keras_owners.layers_in(layer):
        if not is_wrapped(each.add_weight):
            wrap_method(each, "add_weight", add_weight)


def specialize(weight: Any) -> None:
    mix_in(weight, _ShardedWeight)
    _answer_shape_without_reading()


@functools.cache
def _answer_shape_without_reading() -> None:
    """Keras's lookup calls `tf.shape` on the table, and in an eager call that would read it."""
    dispatch.register_dispatchable_type(_ShardedWeight)

    @tf.experimental.dispatch_for_api(tf.shape, {"input": _ShardedWeight})
    def shape(input: Any, out_type: Any = None, name: Any = None) -> tf.Tensor:
        return tf.constant(tuple(input.shape), out_type or tf.int32)


class _ShardedWeight:
    """For a Keras 3 variable."""

    def assign(self: Any, value: Any) -> Any:
        """Keras makes a tensor of an array, which TensorFlow would put on the first GPU."""
        if not anchors.is_eager_without_device():
            return super().assign(value)  # type: ignore[misc]
        with tf.device("CPU:0"):
            return super().assign(value)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A deep copy, or a pickled one, has a plain value and Keras's own class."""
        plain = type(self).__bases__[1]
        return copyreg._reconstructor, (plain, object, None), vars(self)  # type: ignore[attr-defined]

    @added
    def sparse_read(self: Any, indices: Any, name: Any = None) -> Any:
        """`tf.gather` calls this. Without it, it would read the whole table."""
        from shared_vars._tf import keras_layers  # This imports Keras.

        if keras_layers.in_stateless_scope():
            return tf.gather(self.value, indices)
        return self._maybe_autocast(self._value.sparse_read(indices))
