"""One device's side of traced sums and gathers.

Every collective is given a vector, since its key tells only the size. Members whose sizes differ
would use different keys and wait for ever, so they first compare sizes wherever those could differ.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import collective_internals as internals
from shared_vars.collectives import keys
from shared_vars.collectives.carriers import through_collective


def in_replica_order(parts: tf.Tensor, replica_ids: tf.Tensor) -> tf.Tensor:
    """Sorts gathered values, one along the first axis for each member, by the members' ids.

    TensorFlow gathers in an order of its own, which follows the names of tasks and devices and the
    links between GPUs. So each member sends its id too.
    """
    return tf.gather(parts, tf.math.invert_permutation(tf.cast(replica_ids, tf.int32)))


@dataclasses.dataclass(frozen=True)
class Member:
    """Adds a device's collectives to the current graph. Call it under `tf.device(device)`.

    Attributes:
        device: The device's name.
        replica_id: Its place in a gather.
        groups: Its groups.
        default_group: The one to use in a graph that cannot be told the calling thread's.
        token: The handle by which TensorFlow keeps the device's collectives in order.
        options: The `CommunicationOptions`.
    """

    device: str
    replica_id: int
    groups: keys.Groups
    default_group: keys.Lease
    token: tf.Tensor
    options: Any

    def sum(self, value: tf.Tensor, *, compare_sizes: bool) -> tf.Tensor:
        """The sum of all members' values. All must agree on `compare_sizes`."""
        if compare_sizes:
            sizes = self._gather(tf.size(value, tf.int64))
            self._require_equal(sizes, "reduce tensors of one shape. Their sizes are")
        return through_collective(self._sum, value, self.device, summed=True)

    def concatenate(self, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Each of `values`, which have equally many rows, joined by rows with all members'."""
        shapes = [tf.shape(value, tf.int64) for value in values]
        row_sizes = [tf.reduce_prod(shape[1:]) for shape in shapes]
        table = self._gather(
            tf.stack([tf.cast(self.replica_id, tf.int64), shapes[0][0], *row_sizes])
        )
        ids = table[:, 0]
        table = in_replica_order(table[:, 1:], ids)
        self._require_equal(
            table[:, 1:], "gather tensors that differ only along the axis. Their slices have sizes"
        )
        join = functools.partial(self._join_rows, ids, table[:, 0])
        return [through_collective(join, value, self.device) for value in values]

    def _join_rows(self, ids: tf.Tensor, counts: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        shape, longest = tf.shape(value, tf.int64), tf.reduce_max(counts)
        padding = tf.zeros(tf.concat([[longest - shape[0]], shape[1:]], 0), value.dtype)
        padded = in_replica_order(self._gather(tf.concat([value, padding], 0)), ids)
        rows = tf.reshape(padded, tf.concat([[self.groups.size * longest], shape[1:]], 0))
        lengths = tf.reshape(tf.stack([counts, longest - counts], 1), [-1])
        joined = tf.concat(tf.split(rows, lengths, num=2 * self.groups.size)[::2], 0)
        joined.set_shape(tf.TensorShape([None]).concatenate(value.shape[1:]))
        return joined

    def _sum(self, value: tf.Tensor) -> tf.Tensor:
        vector = value if value.shape.rank == 1 else tf.reshape(value, [-1])
        with self._in_order():
            total = tf.raw_ops.CollectiveReduceV2(
                merge_op="Add", final_op="Id", **self._arguments(vector, summed=True)
            )
        return total if vector is value else tf.reshape(total, tf.shape(value))

    def _gather(self, value: tf.Tensor) -> tf.Tensor:
        """All members' values, of one shape, along a new first axis, in TensorFlow's order."""
        vector = tf.reshape(value, [-1])
        with self._in_order():
            joined = tf.raw_ops.CollectiveGatherV2(**self._arguments(vector, summed=False))
        return tf.reshape(joined, tf.concat([[self.groups.size], tf.shape(value)], 0))

    def _require_equal(self, sizes: tf.Tensor, rule: str) -> None:
        # Without the token, TensorFlow would order this op with those of other devices, and so
        # make one member wait for another that is waiting for it.
        data = [f"All replicas must {rule}", sizes, self.token]
        equal = tf.reduce_all(tf.equal(sizes, sizes[:1]))
        with self._in_order():
            tf.raw_ops.Assert(condition=equal, data=data, summarize=self.groups.size * 2)

    def _arguments(self, vector: tf.Tensor, *, summed: bool) -> dict[str, Any]:
        return {
            "input": vector,
            "group_size": self.groups.size,
            "group_key": self.groups.key(self.default_group),
            "instance_key": keys.instance_key(vector, summed=summed),
            "ordering_token": [self.token],
            "communication_hint": self.options.implementation.value.lower(),
            "timeout_seconds": self.options.timeout_seconds,
        }

    def _in_order(self) -> contextlib.AbstractContextManager[Any]:
        """Orders the token's users in graphs where TensorFlow does not, such as a gradient's."""
        graph = tf.compat.v1.get_default_graph()
        if internals.orders_its_ops(graph):
            return contextlib.nullcontext()
        return tf.control_dependencies(graph.capture(self.token).consumers())
