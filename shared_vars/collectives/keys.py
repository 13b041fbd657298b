"""The two keys by which the members of a collective find each other.

Collectives that run at the same time must differ in their group key or their instance key.
TensorFlow also keeps, for good, a record of each pair with the kind, dtype and shape of its first
use. It feeds a new instance key to each collective on each call of a traced function, so the
records pile up, and a loop, which has one key for all iterations, cannot change its shapes.

Here the instance key is worked out from the kind, dtype and size. No record is ever made twice, and
no count can drift between devices or workers. A device runs one call's collectives one after
another, so they may share a key. Calls from different threads use different groups.

TensorFlow keeps an NCCL communicator for each group until the process ends, so all strategies over
the same devices use the same groups.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import collective_internals as internals

_GROUPS_PER_STRATEGY = 64
# Every worker makes the same multi-worker strategies, but may make local ones of its own.
_local_groups = itertools.count(1 << 20, _GROUPS_PER_STRATEGY)
_cluster_groups = itertools.count(1 << 30, _GROUPS_PER_STRATEGY)

_FIRST_INSTANCE = 1 << 29  # Eager collectives keep TensorFlow's keys, which count up from 100.
_DTYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64)
# The largest prime that leaves room for each kind and dtype. Two sizes clash only if they differ
# by a multiple of it, and TensorFlow then raises an error.
_SIZES = 134_217_689


def new_group_base(*, across_workers: bool) -> int:
    """The start of a range of group keys that nothing else in this process uses."""
    return next(_cluster_groups if across_workers else _local_groups)


def instance_key(vector: tf.Tensor, *, summed: bool) -> Any:
    """The key of each collective that sums, or else gathers, vectors of this dtype and size."""
    first = _FIRST_INSTANCE + (2 * _DTYPES.index(vector.dtype) + summed) * _SIZES
    size = vector.shape.num_elements()
    return first + (tf.size(vector) if size is None else size) % _SIZES


def first_devices(groups: Groups, device: str) -> Groups:
    """The group of each worker's first device, out of a group of all devices on several workers."""
    workers = groups.size // len(groups.devices)
    return Groups(groups.first_key + _GROUPS_PER_STRATEGY // 2, [device], workers)


class Groups:
    """The group keys of one set of devices: TensorFlow's, and one more for each further thread.

    Args:
        first_key: TensorFlow's key.
        devices: This process's members.
        size: The number of members on all workers.
    """

    def __init__(self, first_key: int, devices: Sequence[str], size: int) -> None:
        self.size, self.across_workers = size, len(devices) < size
        self.first_key, self.devices = first_key, devices
        # Workers could not agree on which thread has which group, so they have only one.
        self._one_for_each_thread = size > 1 and not self.across_workers
        self._thread = threading.local()
        self._free = [self._formed(first_key) if self._one_for_each_thread else first_key]

    def key(self, default: Lease) -> Any:
        """The group key for a collective that is being traced: that of the thread that will run it.

        A graph that cannot be told the key when it is called, such as a gradient's, has `default`.
        """
        if not self._one_for_each_thread or internals.in_xla(tf.compat.v1.get_default_graph()):
            return self.first_key
        return internals.from_caller(self, lambda: self.lease().tensor, default=default.key)

    def lease(self) -> Lease:
        """The current thread's group, which no other running thread has."""
        if not hasattr(self._thread, "lease"):
            if not self._one_for_each_thread:
                return Lease(self.first_key, [])
            try:
                key = self._free.pop()
            except IndexError:
                key = self._formed(new_group_base(across_workers=False))
            self._thread.lease = Lease(key, self._free)
        return self._thread.lease

    @contextlib.contextmanager
    def borrowing(self, lease: Lease) -> Iterator[None]:
        """Gives a replica's thread the group of the thread that called `run`."""
        self._thread.lease = lease
        try:
            yield
        finally:
            del self._thread.lease

    def _formed(self, key: int) -> int:
        """Runs a group's first collective, so that no step has to.

        If a replica fails while the others wait for their group to form, TensorFlow aborts every
        collective in the process for good. Once the group has formed, only that step fails.
        """

        def join(device: str) -> tf.Tensor:
            with tf.device(device):
                zero = tf.zeros([1])
                return tf.raw_ops.CollectiveReduceV2(
                    input=zero,
                    group_size=self.size,
                    group_key=key,
                    instance_key=instance_key(zero, summed=True),
                    ordering_token=[],
                    merge_op="Add",
                    final_op="Id",
                    communication_hint="ring",
                )

        # A graph needs no Python threads, which cannot start while the interpreter shuts down.
        with tf.init_scope(), tf.device(None):
            tf.compat.v1.wrap_function(lambda: list(map(join, self.devices)), [])()
        return key


class Lease:
    """A group key, which goes back to the list `free` when no thread or strategy holds it."""

    def __init__(self, key: int, free: list[int]) -> None:
        self.key = key
        weakref.finalize(self, free.append, key).atexit = False

    @functools.cached_property
    def tensor(self) -> tf.Tensor:
        with tf.init_scope(), tf.device(None), tf.device("CPU:0"):
            return tf.constant(self.key)
