"""How a tensor is cut into one part for each device, and put together again."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_EVEN_ENOUGH = 8  # With so many rows for each part, one more row hardly matters.


@dataclasses.dataclass(frozen=True)
class Cut:
    """Contiguous parts of one axis, whose lengths differ by at most one.

    >>> Cut.of((100, 3), 3).lengths
    [33, 33, 34]
    >>> Cut.of((3, 3, 64, 32), 4).part_shape(0)
    (3, 3, 16, 32)
    """

    shape: tuple[int, ...]
    axis: int
    count: int

    @classmethod
    def of(cls, shape: Sequence[int], count: int) -> Cut | None:
        """Cuts by rows, unless there are few. None if no axis has an entry for each part."""
        shape = tuple(shape)
        if max(shape, default=0) < count:
            return None
        by_rows = shape[0] % count == 0 or shape[0] >= _EVEN_ENOUGH * count
        return cls(shape, 0 if by_rows else shape.index(max(shape)), count)

    def start(self, part: int) -> int:
        return self.shape[self.axis] * part // self.count

    @property
    def lengths(self) -> list[int]:
        return [self.start(part + 1) - self.start(part) for part in range(self.count)]

    def part_shape(self, part: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.lengths[part], *self.shape[self.axis + 1 :])

    def part_bytes(self, dtype: tf.DType) -> tuple[int, ...]:
        return tuple(math.prod(self.part_shape(part)) * dtype.size for part in range(self.count))

    def split(self, whole: Any) -> list[Any]:
        """The parts of a tensor. Those of IndexedSlices stay sparse, and number their own rows."""
        if not isinstance(whole, tf.IndexedSlices):
            parts = tf.split(whole, self.lengths, self.axis)
            for at, part in enumerate(parts):
                part.set_shape(self.part_shape(at))
            return parts
        if self.axis:
            values, rows = tf.split(whole.values, self.lengths, self.axis), [whole.indices]
            rows *= self.count
        else:
            places, rows = self.route(whole.indices)
            values = [tf.gather(whole.values, own) for own in places]
        return [self.sparse_part(at, *pair) for at, pair in enumerate(zip(values, rows))]

    def sparse_part(self, part: int, values: Any, rows: Any) -> tf.IndexedSlices:
        return tf.IndexedSlices(values, rows, tf.constant(self.part_shape(part), rows.dtype))

    def join(self, parts: Sequence[Any]) -> tf.Tensor:
        return tf.concat(list(parts), self.axis)

    def route(self, rows: Any) -> tuple[list[Any], list[Any]]:
        """For each part, the places in the vector `rows` that fall to it, and its numbers for them.

        A row that does not exist falls to the first or the last part, and does not exist there.
        """
        starts = tf.constant([self.start(part) for part in range(1, self.count)], rows.dtype)
        owners = tf.searchsorted(starts, rows, side="right")
        places = tf.dynamic_partition(tf.range(tf.size(rows)), owners, self.count)
        return places, [tf.gather(rows, own) - self.start(at) for at, own in enumerate(places)]
