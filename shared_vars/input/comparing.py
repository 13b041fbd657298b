"""Digests, which tell whether workers have the same batch, and samples, for the same rows."""

from __future__ import annotations

import collections
import functools
import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars.partition.observing import digest_of_values
from shared_vars.workers.roster import Roster

SAMPLE_ROWS = 256


def tensors_in(value: Any) -> list[Any]:
    """The dense tensors that a nest is made of."""
    return [x for x in tf.nest.flatten(value, expand_composites=True) if x is not None]


def digest(value: Any) -> Any:
    """An int64 tensor that depends on the shapes and values in a nest."""
    with tf.device("CPU:0"):
        tensors = [x for tensor in tensors_in(value) for x in (tf.shape(tensor), tensor)]
    return digest_of_values(tensors)


class Sample(collections.Counter[int]):
    """How often a column holds each of its rows that have the least digests.

    Workers that read the same rows, in whatever order, get the same sample.
    """

    def add(self, column: Any) -> Sample:
        digests, counts = np.unique(_row_digests(column), return_counts=True)
        self.update(dict(zip(digests[:SAMPLE_ROWS].tolist(), counts.tolist())))
        for extra in heapq.nlargest(len(self) - SAMPLE_ROWS, self):
            del self[extra]
        return self

    def numbers(self) -> list[int]:
        """Always equally many, for `from_numbers`."""
        return [x for pair in self.items() for x in pair] + [0, 0] * (SAMPLE_ROWS - len(self))

    @classmethod
    def from_numbers(cls, numbers: Any) -> Sample:
        return cls({row: count for row, count in np.reshape(numbers, [-1, 2]).tolist() if count})


def is_own_pass(own: Sequence[Sample], chiefs: Sequence[Sample]) -> bool:
    """Whether no column of a worker's whole pass holds the chief's rows.

    Most of them are enough, since each worker may have dropped another remainder. A column with
    one value in all rows, such as weights of 1, shows nothing.
    """
    return any(own) and not any(
        len(theirs) > 1 and 2 * len(mine.items() & theirs.items()) > len(mine)
        for mine, theirs in zip(own, chiefs)
    )


def repeats_own_rows(own: Sequence[Sample], chiefs: Sequence[Sample]) -> bool:
    """Whether both workers have seen all their rows twice, and share none in some column."""
    has_repeated = all(x and min(x.values()) > 1 for x in (*own, *chiefs))
    return has_repeated and any(a.keys().isdisjoint(b) for a, b in zip(own, chiefs))


def own_data_error(roster: Roster, rank: int, cause: str) -> ValueError:
    return ValueError(
        f"The data of {roster.name(rank)} differs from that of {roster.name(0)}: {cause}. Every "
        "worker takes its rows of the chief's batches, so its own data would go unused. If each "
        "worker has data of its own, use `strategy.distribute_datasets_from_function`, or set the "
        "dataset's `auto_shard_policy` to OFF. If not, give all workers the same data, and seed "
        "whatever makes, splits or changes it with the same number."
    )


def _row_digests(column: Any) -> Any:
    """Zeros that pad a row do not count. Of strings and composite tensors, each value is a row."""
    if isinstance(column, (tf.RaggedTensor, tf.SparseTensor)):
        return _row_digests(column.values)
    column = tensors_in(column)[0]
    if column.dtype == tf.string:
        with tf.device("CPU:0"):
            return tf.bitcast(tf.fingerprint(tf.reshape(column, [-1])), tf.int64).numpy()
    array = np.ascontiguousarray(column)
    if not array.size:
        return np.zeros(0, np.int64)
    bits = array.reshape(*(*array.shape, 1)[:2], -1).view(f"u{min(array.itemsize, 8)}")
    sums = bits.sum(2, np.promote_types(bits.dtype, np.uint32)).astype(np.uint64)
    return ((sums ^ (sums >> np.uint64(29))) @ _weights(sums.shape[1])).view(np.int64)


@functools.lru_cache(maxsize=8)
def _weights(count: int) -> Any:
    """Odd numbers that are the same on all machines. A longer series begins with a shorter one."""
    return np.random.PCG64(0).random_raw(count) | np.uint64(1)
