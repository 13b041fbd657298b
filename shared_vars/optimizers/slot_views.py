"""Variables that own no memory, through which a slot keeps its plain name and shape."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute
from shared_vars._tf.keras_variables import VirtualVariable
from shared_vars.optimizers import layout


class Window(VirtualVariable):
    """A variable, or a span of a vector variable, read and written with the given shape.

    If the storage has an owner, it stands for a mirrored variable: when every replica writes, as
    each would to its own copy, only the owner's write is made.

    Attributes:
        owner: The position of the one device that holds the storage, if only one does.
        traced: Whether a function holds the storage through this view.
    """

    def __init__(
        self,
        storage: tf.Variable,
        span: range | None,
        shape: layout.Shape,
        name: str,
        owner: int | None = None,
        strategy: tf.distribute.Strategy | None = None,
    ) -> None:
        super().__init__(storage, shape, name, strategy)
        self._span = span
        self.owner = owner
        self.traced = False

    def read(self) -> tf.Tensor:
        if distribute.is_exporting():
            return self.exported().read_value()
        self.traced |= tf.inside_function()
        whole = tf.convert_to_tensor(self.storage)
        if self._span is None:
            return whole
        return tf.reshape(tf.slice(whole, [self._span.start], [len(self._span)]), self.shape)

    def write(self, value: tf.Tensor) -> None:
        if distribute.is_exporting():
            self.exported().assign(value)
            return
        self.traced |= tf.inside_function()
        writer = distribute.current_device_of(self.strategy)
        if None not in (self.owner, writer) and writer != self.owner:
            return
        if self._span is not None:
            whole = tf.convert_to_tensor(self.storage)
            before, after = whole[: self._span.start], whole[self._span.stop :]
            value = tf.concat([before, tf.reshape(value, [-1]), after], 0)
        self.storage.assign(value)

    def update(self, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        def on_device(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            return fn(self, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            if self.owner is not None:
                stack.enter_context(distribute.as_device(self.strategy, self.owner))
            return self.strategy.extended.update(self.storage, on_device, args, kwargs, group)


class Nothing(VirtualVariable):
    """A variable without elements. A device that owns no variable of a step updates this one."""

    def __init__(self, like: tf.Variable) -> None:
        super().__init__(like, (0,), "nothing")

    dtype = tf.float32

    def read(self) -> tf.Tensor:
        return tf.zeros([0])

    def write(self, value: tf.Tensor) -> None:
        pass
