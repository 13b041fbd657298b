"""Checks that the workers hold the same data, where no seed can see to that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars.workers import coordination
from shared_vars.workers.roster import Roster

_ADVICE = (
    "Every worker reads all the data and keeps its part of each batch, so all must read the same "
    "rows in the same order. Seed whatever shuffles, splits or changes them with the same number "
    "on every worker, and sort lists of files. If each worker has data of its own, use "
    "`strategy.distribute_datasets_from_function`."
)
_READ_MS = 60_000


def describe(tensors: Sequence[Any]) -> list[list[Any]]:
    """For each tensor its shape, a digest, and for strings a digest that ignores their order."""
    descriptions = []
    for tensor in tensors:
        if tensor.dtype not in (tf.resource, tf.variant):
            in_any_order = None
            if tensor.dtype == tf.string:
                in_any_order = int(tf.reduce_sum(tf.strings.to_hash_bucket_fast(tensor, 2**31)))
            descriptions.append([tensor.shape.as_list(), int(_digest(tensor)), in_any_order])
    return descriptions


def require_same_data(roster: Roster, described: Sequence[list[list[Any]]]) -> None:
    """Takes each worker's `describe`. Other strings are allowed, since machines' paths differ."""
    for rank, own in enumerate(described):
        same = len(own) == len(described[0]) and all(
            a[0] == b[0] and (a[1] == b[1] or a[2] != b[2]) for a, b in zip(own, described[0])
        )
        if not same:
            raise ValueError(
                f"The data of {roster.name(rank)} differs from that of {roster.name(0)}, in its "
                f"values or their order. {_ADVICE}"
            )


def with_batches_compared(dataset: Any, roster: Roster, seed: int) -> Any:
    """The same batches, or an error in place of one that differs from a neighbouring worker's.

    Of two workers, the first to read a batch leaves its digest in the cluster's store, and the
    second compares. So no worker waits, however far ahead it reads.
    """
    neighbours = [r for r in (roster.rank - 1, roster.rank + 1) if 0 <= r < len(roster.tasks)]

    def compare(number: Any, digests: Any) -> bool:
        mine = digests.tobytes().hex() or "none"
        for other in neighbours:
            key = f"batches/{min(other, roster.rank)}/{seed}/{number}"
            if coordination.post(key, mine):
                continue
            theirs = coordination.read(key, _READ_MS)
            coordination.remove(key)
            if theirs != mine:
                first, second = map(roster.name, sorted([other, roster.rank]))
                raise ValueError(f"{first} and {second} have read different batches. {_ADVICE}")
        return True

    @tf.autograph.experimental.do_not_convert
    def checked(number: tf.Tensor, batch: Any) -> Any:
        parts = tf.nest.flatten(batch, expand_composites=True)
        digests = [_digest(part) for part in parts if part is not None and part.dtype != tf.variant]
        same = tf.numpy_function(compare, [number, tf.stack(digests)], tf.bool)
        with tf.control_dependencies([same]):
            return tf.nest.map_structure(
                lambda part: None if part is None else tf.identity(part),
                batch,
                expand_composites=True,
            )

    # Random numbers tell the batches of one pass from those of every other.
    numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    return tf.data.Dataset.zip((numbers, dataset)).map(checked).prefetch(1)


def _digest(tensor: Any) -> Any:
    with tf.device("CPU:0"):
        return tf.bitcast(tf.fingerprint(tf.reshape(tensor, [1, -1]))[0], tf.int64)
