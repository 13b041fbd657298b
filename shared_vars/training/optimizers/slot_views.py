"""Variables that own no memory: a part of one variable, and many variables as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf.keras_variables import VirtualVariable
from shared_vars.training.optimizers import layout


class Window(VirtualVariable):
    """Some spans of a vector variable, read and written as one variable of the given shape."""

    def __init__(
        self, vector: tf.Variable, spans: Sequence[range], shape: layout.Shape, name: str
    ) -> None:
        super().__init__(vector, shape, name)
        self._vector = vector
        # Cutting at these edges gives pieces that lie in turn outside and inside the window.
        edges = [0, spans[0].start, spans[0].stop]
        for span in spans[1:]:
            if span.start == edges[-1]:
                edges[-1] = span.stop
            else:
                edges += [span.start, span.stop]
        edges.append(vector.shape[0])
        self._sizes = [stop - start for start, stop in zip(edges, edges[1:])]

    def read(self) -> tf.Tensor:
        vector = tf.convert_to_tensor(self._vector)
        if len(self._sizes) == 3:
            inside = tf.slice(vector, self._sizes[:1], self._sizes[1:2])
        else:
            inside = layout.concat(layout.split(vector, self._sizes)[1::2])
        return tf.reshape(inside, self.shape)

    def write(self, value: tf.Tensor) -> None:
        pieces = layout.split(tf.convert_to_tensor(self._vector), self._sizes)
        pieces[1::2] = layout.split(tf.reshape(value, [-1]), self._sizes[1::2])
        self._vector.assign(layout.concat(pieces))


class Joined(VirtualVariable):
    """One device's copies of several variables as a vector. Writes wait for `flush`.

    Most rules only add to or subtract from their variable. Then the members are never read, and
    each costs one op.
    """

    def __init__(self, members: Sequence[tf.Variable], plan: layout.Layout) -> None:
        super().__init__(members[0], (plan.size,), "bucket")
        self._members = members
        self._layout = plan
        self._current: tf.Tensor | None = None
        self._pending: tuple[str, tf.Tensor] | None = None

    def read(self) -> tf.Tensor:
        if self._current is None:
            self.flush()
            self._current = self._layout.join(self._members)
        return self._current

    def write(self, value: tf.Tensor) -> None:
        self._current = value
        self._pending = "assign", value

    def assign_add(self, delta: Any, *args: Any, **kwargs: Any) -> VirtualVariable:
        return self._shift("assign_add", delta)

    def assign_sub(self, delta: Any, *args: Any, **kwargs: Any) -> VirtualVariable:
        return self._shift("assign_sub", delta)

    def _shift(self, method: str, delta: Any) -> VirtualVariable:
        if self._current is not None or self._pending is not None:
            return getattr(super(), method)(delta)
        self._pending = method, self.checked(delta)
        return self

    def flush(self) -> None:
        """Passes what was written on to the members."""
        if self._pending is not None:
            method, vector = self._pending
            self._pending = None
            for member, part in zip(self._members, self._layout.split(vector)):
                getattr(member, method)(part, read_value=False)
