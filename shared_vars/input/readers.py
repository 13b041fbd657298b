"""Reads one share for each of this worker's replicas, with as few eager ops as possible."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distributed_input


class Reader:
    """Reads from a `tf.data.Iterator` for each replica. Several replicas may have the same one.

    Args:
        iterators: By replica.
        devices: By replica, where its share belongs.
        wrap: The class of a batch's distributed values, or None if there is only one replica.
    """

    def __init__(self, iterators: Sequence[Any], devices: Sequence[str], wrap: Any) -> None:
        self._iterators, self._devices, self._wrap = iterators, devices, wrap
        self.spec = iterators[0].element_spec
        self._shared = len(iterators) > 1 and iterators[0] is iterators[1]
        self._dense = all(type(spec) is tf.TensorSpec for spec in tf.nest.flatten(self.spec))

    def read(self) -> list[list[Any]]:
        """The leaves of each replica's next share. The list stops where the data does."""
        shares = []
        for iterator, device in zip(self._iterators, self._devices):
            try:
                shares.append(self._leaves(iterator, device))
            except tf.errors.OutOfRangeError:
                break
        return shares

    def is_full(self, shares: Sequence[Any]) -> bool:
        """Whether `read` found a share for every replica."""
        return len(shares) == len(self._devices)

    def batch(self, shares: Sequence[Any]) -> Any:
        """The distributed batch. Replicas for which `read` found nothing get empty shares."""
        shares = [*shares, *map(self._empty, self._devices[len(shares) :])]
        leaves = map(self._wrap, zip(*shares)) if self._wrap else shares[0]
        return tf.nest.pack_sequence_as(self.spec, list(leaves))

    def _leaves(self, iterator: Any, device: str) -> list[Any]:
        if self._dense and self._shared:
            tensors = distributed_input.next_tensors(iterator)
            return [distributed_input.moved(tensor, device) for tensor in tensors]
        with tf.device(device):
            tensors = distributed_input.next_tensors(iterator)
            if self._shared:
                tensors = [distributed_input.moved(tensor, device) for tensor in tensors]
            if self._dense:
                return tensors
            return tf.nest.flatten(distributed_input.decoded(self.spec, tensors))

    def _empty(self, device: str) -> list[Any]:
        with tf.device(device):
            return tf.nest.flatten(distributed_input.empty_share(self.spec))


def as_dataset(batches: Callable[[], Iterator[Any]], spec: Any, after: Sequence[Any] = ()) -> Any:
    """The shares of distributed batches, for traced code. It reads a batch only when asked to.

    Args:
        batches: Starts a pass. TensorFlow keeps it for ever, so it should hold nothing large.
        spec: The type of a share.
        after: Tensors that must be computed first.
    """

    def shares(*_: Any) -> Iterator[Any]:
        for batch in batches():
            for leaves in zip(*(leaf.values for leaf in tf.nest.flatten(batch))):
                yield tf.nest.pack_sequence_as(spec, leaves)

    options = tf.data.Options()
    options.autotune.enabled = False  # Or it would prefetch, and further on some workers.
    options.experimental_optimization.apply_default_optimizations = False
    options.threading.private_threadpool_size = 1  # The source needs the shared threads.
    dataset = tf.data.Dataset.from_generator(shares, args=after, output_signature=spec)
    return dataset.with_options(options)


class HostShares:
    """Stands for TensorFlow's iterator of one worker, where all replicas read host memory.

    One plain iterator serves them in turn. TensorFlow's has a pipeline for each device, and traces
    six functions to make each of them.

    Args:
        iterate: Gives that iterator. It is called once, when traced code first needs it.
        devices: By replica, where its share belongs.
    """

    def __init__(self, iterate: Callable[[], Any], devices: Sequence[str]) -> None:
        self._iterate, self._devices = iterate, devices

    @functools.cached_property
    def iterator(self) -> Any:
        return self._iterate()

    def get_next_as_list(self, name: str | None = None) -> list[Any]:
        return [_placed(self.iterator.get_next(), device) for device in self._devices]

    def get_next_as_optional_list(self) -> list[Any]:
        return [_placed(self.iterator.get_next_as_optional(), device) for device in self._devices]


def _placed(value: Any, device: str) -> Any:
    def identity(tensor: Any) -> Any:
        return None if tensor is None else tf.identity(tensor)

    with tf.device(device):
        return tf.nest.map_structure(identity, value, expand_composites=True)


@functools.cache
def true() -> Any:
    """An eager True, made once."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.constant(True)
