"""How a tensor is cut into one shard for each device, and put together again."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_EVEN_ENOUGH = 8  # With so many rows for each shard, one more row hardly matters.


@dataclasses.dataclass(frozen=True)
class Cut:
    """Contiguous shards of one axis, whose lengths differ by at most one.

    >>> Cut.of((100, 3), 3).lengths
    [33, 33, 34]
    >>> Cut.of((3, 3, 64, 32), 4).shard_shape(0)
    (3, 3, 16, 32)
    """

    shape: tuple[int, ...]
    axis: int
    count: int

    @classmethod
    def of(cls, shape: Sequence[int], count: int) -> Cut | None:
        """Cuts by rows, unless there are few. None if no axis has an entry for each shard."""
        shape = tuple(shape)
        if max(shape, default=0) < count:
            return None
        by_rows = shape[0] % count == 0 or shape[0] >= _EVEN_ENOUGH * count
        return cls(shape, 0 if by_rows else shape.index(max(shape)), count)

    def start(self, shard: int) -> int:
        return self.shape[self.axis] * shard // self.count

    @property
    def lengths(self) -> list[int]:
        return [self.start(shard + 1) - self.start(shard) for shard in range(self.count)]

    def shard_shape(self, shard: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.lengths[shard], *self.shape[self.axis + 1 :])

    def shard_bytes(self, dtype: tf.DType) -> tuple[int, ...]:
        return tuple(math.prod(self.shard_shape(shard)) * dtype.size for shard in range(self.count))

    def split(self, whole: Any) -> list[Any]:
        """The shards of a tensor. Those of IndexedSlices stay sparse, and number their own rows."""
        if not isinstance(whole, tf.IndexedSlices):
            shards = tf.split(whole, self.lengths, self.axis)
            for at, shard in enumerate(shards):
                shard.set_shape(self.shard_shape(at))
            return shards
        if self.axis:
            values, rows = tf.split(whole.values, self.lengths, self.axis), [whole.indices]
            rows *= self.count
        else:
            places, rows = self.route(whole.indices)
            values = [tf.gather(whole.values, own) for own in places]
        return [self.sparse_shard(at, *pair) for at, pair in enumerate(zip(values, rows))]

    def sparse_shard(self, shard: int, values: Any, rows: Any) -> tf.IndexedSlices:
        return tf.IndexedSlices(values, rows, tf.constant(self.shard_shape(shard), rows.dtype))

    def join(self, shards: Sequence[Any]) -> tf.Tensor:
        return tf.concat(list(shards), self.axis)

    def route(self, rows: Any) -> tuple[list[Any], list[Any]]:
        """For each shard, the places in `rows` that fall to it, and their numbers there.

        A row that does not exist falls to the first or the last shard, and does not exist there.
        """
        starts = tf.constant([self.start(shard) for shard in range(1, self.count)], rows.dtype)
        owners = tf.searchsorted(starts, rows, side="right")
        places = tf.dynamic_partition(tf.range(tf.size(rows)), owners, self.count)
        return places, [tf.gather(rows, own) - self.start(at) for at, own in enumerate(places)]
