"""Reads one share for each of this worker's replicas, with as few eager ops as possible."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distributed_input


class Reader:
    """Reads from a `tf.data.Iterator` for each replica. Several replicas may have the same one.

    Args:
        iterators: By replica.
        devices: By replica, where its share belongs.
        wrap: Whether batches hold PerReplica values. If not, there is one replica.
    """

    def __init__(self, iterators: Sequence[Any], devices: Sequence[str], wrap: bool) -> None:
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
        leaves = map(distributed_input.PerReplica, zip(*shares)) if self._wrap else shares[0]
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


class HostShares:
    """Stands for TensorFlow's iterator of one worker, where all replicas read host memory.

    One plain iterator serves them in turn. TensorFlow's has a pipeline for each device, and traces
    six functions to make each of them.
    """

    def __init__(self, iterator: Any, devices: Sequence[str]) -> None:
        self.iterator, self._devices = iterator, devices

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
