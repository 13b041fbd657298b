"""The devices that run a program, and how tensors cross between them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars import collectives
from shared_vars._tf import distribute, function_calls
from shared_vars.partition.programs import encoding
from shared_vars.partition.programs.program import Exchange

# For each strategy's `extended`, the traces of `eager_table` by their number of columns.
_tables: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


class Mesh:
    """A strategy's replicas.

    Attributes:
        devices: Those of this process.
        workers: How many processes there are. Each has as many devices.
        worker: This one's number.
    """

    def __init__(self, strategy: Any) -> None:
        self._extended = strategy.extended
        self.devices: Sequence[Any] = strategy.extended.worker_devices
        self.workers: int = distribute.replica_count(strategy) // len(self.devices)
        self.worker: Any = distribute.worker_index(strategy.extended)

    @property
    def replicas(self) -> int:
        return self.workers * len(self.devices)

    @functools.cached_property
    def device_type(self) -> str:
        return tf.DeviceSpec.from_string(self.devices[0]).device_type

    def all_reduce(self, vector: Any) -> Any:
        """The sum of one vector of floats from each worker."""
        return collectives.sum_among_workers(self._extended, vector)

    def exchange(self, exchanges: Sequence[Exchange], given: Sequence[Sequence[Any]]) -> list[Any]:
        """For each exchange, given its tensor on each device, the result for each device."""
        results: dict[int, Any] = {}
        found: dict[int, list[Any]] = {}
        by_strategy, by_workers = [], []
        for at, (exchange, own) in enumerate(zip(exchanges, given)):
            device = 0 if self.workers > 1 else exchange.device or 0
            with tf.device(self.devices[device]):
                if exchange.axis is not None:
                    results[at] = tf.concat(own, exchange.axis)
                elif exchange.kind != "broadcast" and own[0].dtype == tf.string:
                    # These are rows among empty strings, so joining them is adding them.
                    results[at] = tf.strings.join(self.collect(tf.strings.join(own)))
                elif exchange.kind == "broadcast" and not encoding.can_add(own[0]):
                    results[at] = self.collect(own[0])[0]
                elif self._is_swapped(exchange, own[0]):
                    found[at] = [_added_on(x, own) for x in self.devices]
                elif self._leaves_to_strategy(exchange, own[0]):
                    by_strategy.append(at)
                else:
                    results[at] = self._workers_term(exchange, own)
                    by_workers += [at] * (self.workers > 1)
        results.update(zip(by_workers, self.sum_over_workers([results[at] for at in by_workers])))
        found.update({at: [x] * len(self.devices) for at, x in results.items()})
        if by_strategy:
            values = [distribute.per_replica(given[at]) for at in by_strategy]
            sums = self._extended.batch_reduce_to("SUM", [(x, x) for x in values])
            found.update({at: list(x.values) for at, x in zip(by_strategy, sums)})
        for at, exchange in enumerate(exchanges):
            for tensor in found[at]:
                tensor.set_shape(exchange.outputs[0].shape)
        return [found[at] for at in range(len(exchanges))]

    def _workers_term(self, exchange: Exchange, own: Sequence[Any]) -> Any:
        """What this worker adds to the others' tensors."""
        if exchange.kind == "broadcast":
            return self._on_chief(own[0])
        return own[0] if exchange.kind == "message" else _added(own)

    def _on_chief(self, tensor: Any) -> Any:
        is_chief = tf.equal(self.worker, 0)
        return tf.raw_ops.Select(condition=is_chief, x=tensor, y=tf.zeros_like(tensor))

    def _is_swapped(self, exchange: Exchange, tensor: Any) -> bool:
        """Whether two devices each add the other's term to their own, which gives equal bits."""
        is_pair = self.workers == 1 and len(self.devices) == 2 and exchange.device is None
        return is_pair and encoding.is_small(tensor) and not self._has_chosen_reduction

    def _leaves_to_strategy(self, exchange: Exchange, tensor: Any) -> bool:
        """Whether the strategy's own reduction is asked for, or saves GPUs a second hop."""
        has_collectives = distribute.collective_ops(self._extended) is not None
        if self.workers > 1 or len(self.devices) == 1 or not has_collectives:
            return False
        for_all_gpus = exchange.device is None and self.device_type == "GPU"
        return tensor.dtype.is_floating and (for_all_gpus or self._has_chosen_reduction)

    @property
    def _has_chosen_reduction(self) -> bool:
        has_collectives = distribute.collective_ops(self._extended) is not None
        return has_collectives and distribute.chooses_its_reductions(self._extended)

    def sum_over_workers(self, tensors: Sequence[Any]) -> list[Any]:
        """Each tensor's sum, in as few all-reduces as its dtype and size allow."""
        if self.workers == 1:
            return list(tensors)
        with tf.device(self.devices[0]):
            return encoding.summed(tensors, self.all_reduce, self.workers)

    def table(self, vector: Any) -> Any:
        """A line for each worker, with its vector. All have the same length."""
        return self.sum_over_workers([self.own_line(vector)])[0]

    def own_line(self, vector: Any) -> Any:
        """This worker's term of `table`."""
        line = tf.pad(vector[None], [[self.worker, self.workers - 1 - self.worker], [0, 0]])
        line.set_shape([self.workers, vector.shape[0]])
        return line

    def eager_table(self, numbers: Sequence[int]) -> Any:
        """`table` outside a trace, as an array."""
        traces = _tables.setdefault(self._extended, {})
        if len(numbers) not in traces:
            spec = tf.TensorSpec([len(numbers)], tf.int64)
            traces[len(numbers)] = function_calls.traced_once(self.table, spec)
        line = tf.constant(numbers, tf.int64)
        return function_calls.call_flat(traces[len(numbers)], [line]).numpy()

    def collect(self, tensor: Any) -> list[Any]:
        """Each worker's tensor, whatever its shape and dtype. This is slow."""
        if self.workers == 1:
            return [tensor]
        own = encoding.as_bytes(tensor)
        sizes = self.table(tf.reshape(tf.size(own), [1]))[:, 0]
        before = tf.reduce_sum(sizes[: self.worker])
        padded = tf.pad(own, [[before, tf.reduce_sum(sizes) - before - tf.size(own)]])
        pieces = tf.split(self.sum_over_workers([padded])[0], sizes, num=self.workers)
        return [encoding.from_bytes(x, tensor.dtype, tensor.shape.rank) for x in pieces]

    def from_chief(self, tensors: Sequence[Any]) -> list[Any]:
        """The first worker's values of tensors that have the same shapes on all."""
        if self.workers == 1:
            return list(tensors)
        return self.sum_over_workers(list(map(self._on_chief, tensors)))


def _added(terms: Sequence[Any]) -> Any:
    """Booleans come here only as rows among zeros."""
    return functools.reduce(tf.logical_or, terms) if terms[0].dtype.is_bool else tf.add_n(terms)


def _added_on(device: Any, terms: Sequence[Any]) -> Any:
    with tf.device(device):
        return _added(terms)
