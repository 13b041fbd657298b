# ruff: noqa: SLF001
"""What we override in TensorFlow's distributed datasets.

Each mixin has the first base of the class that it is for, or Python would refuse to change an
object's class.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Optional

import tensorflow as tf

from shared_vars._tf import autograph, distributed_input, keras_trainer
from shared_vars._tf.classes import added, mix_in
from shared_vars.input import empty_shares, following, iterators, read_ahead, readers, same_weights
from shared_vars.partition.batches import Pieces
from shared_vars.partition.mesh import Mesh
from shared_vars.workers.bulletin import bulletin_of
from shared_vars.workers.peers import peers_of

# Is told who in Keras starts to read a distributed dataset, and may return the iterator to use.
KerasReading = Callable[[keras_trainer.Caller, Any], Optional[Iterator[Any]]]


def specialized(distributed: Any, for_keras: KerasReading) -> Any:
    """Puts the overrides on a distributed dataset, unless it is for a TF1 graph."""
    pipelines = distributed_input.pipelines(distributed)
    if pipelines and tf.compat.v1.executing_eagerly_outside_functions():
        mix_in(distributed, _Dataset)
        distributed._for_keras, distributed._rows = for_keras, None
        for at, shares in enumerate(pipelines):
            distributed_input.let_none_be_empty(shares.element_spec)
            if hasattr(distributed, "_cloned_datasets"):  # Only rebatching makes shares of no rows.
                pipelines[at] = empty_shares.mended(shares)
        if not hasattr(distributed, "_cloned_datasets") and tf.executing_eagerly():
            _agree_on_length(distributed)
    return distributed


def reading_from(distributed: Any, rows: following.DealtRows, after: Sequence[Any] = ()) -> Any:
    """Has a specialized dataset read `rows`, in traced code once `after` is computed."""
    weak_rows: Any = weakref.ref(rows)
    bulletin = bulletin_of(distributed._strategy)
    hosts = [distributed_input.full_name(distributed._input_workers.worker_devices[0])]

    def batches() -> Iterator[Any]:
        source = following.Pass(weak_rows(), hosts * weak_rows().cutter.local)
        return read_ahead.ClusterReader(source, bulletin, reads_ahead=True)

    distributed._rows = rows
    distributed_input.pipelines(distributed)[0] = readers.as_dataset(batches, rows.spec, after)
    mix_in(distributed, _ReadOnDemand)
    return distributed


def _agree_on_length(distributed: Any) -> None:
    """Keras ends an epoch when the dataset's length says so. Each worker's own may differ."""
    peers = peers_of(distributed._strategy)
    if peers is not None:
        own = int(distributed._cardinality)
        lengths = peers.exchange("length", own, "distributing a dataset", patient=True)
        local = len(distributed._strategy.extended.worker_devices)
        # TensorFlow has negative numbers for endless and unknown.
        endless_or_unknown = max((x for x in lengths if x < 0), default=None)
        distributed._cardinality = endless_or_unknown or -(-max(lengths) // local)


class _Dataset(Iterable[Any]):
    """For a distributed dataset."""

    @autograph.unconverted
    def __iter__(self: Any) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        caller = keras_trainer.caller()
        if caller is not None and (peeked := self._for_keras(caller, self)) is not None:
            return peeked
        return self._iterate(caller)

    @added
    def _iterate(self: Any, caller: keras_trainer.Caller | None, on_host: bool = False) -> Any:
        same_weights.take_chiefs_once(self._strategy)
        shares = distributed_input.shares_of(self)
        options = self._options or tf.distribute.InputOptions()
        per_worker = tf.distribute.InputReplicationMode.PER_WORKER
        if shares is None or options.experimental_replication_mode != per_worker:
            return super().__iter__()

        (host,) = self._input_workers.worker_devices
        devices = self._input_workers.compute_devices_for_worker(0)
        if on_host:
            devices = (distributed_input.full_name(host),) * len(devices)
        bulletin = bulletin_of(self._strategy)
        if self._rows is not None:
            length = None if caller is None else caller.data_adapter.num_batches
            rows = following.Pass(self._rows, devices, length)
            batches = read_ahead.ClusterReader(rows, bulletin, reads_ahead=True)
            return iterators.over_batches(self, batches, rows.spec, devices)
        if {tf.DeviceSpec.from_string(device).device_type for device in devices} == {"CPU"}:
            with tf.device(host):
                source = iter(self._prefetched(options.experimental_per_replica_buffer_size))
            iterator: Any = iterators.over_host_shares(
                self, readers.HostShares(lambda: source, devices)
            )
            sources = [source] * len(devices)
        else:
            # TensorFlow's pipelines copy the next share to each device while a step runs.
            iterator = super().__iter__()
            sources = iterator._iterators[0]._iterator._device_iterators
        mix_in(iterator, iterators.EagerIterator)
        has_peers = self._strategy.extended._in_multi_worker_mode()
        is_cut = hasattr(self, "_cloned_datasets") and not has_peers  # From one whole batch.
        kind = Pieces if is_cut else distributed_input.PerReplica
        wrap = kind if distributed_input.always_wraps(self._strategy) else None
        iterator._reader, iterator._batches = readers.Reader(sources, devices, wrap), None
        if has_peers:
            own = read_ahead.OwnShares(iterator._reader, Mesh(self._strategy))
            iterator._batches = read_ahead.ClusterReader(own, bulletin, caller is not None)
            if caller is not None:  # Keras reads only eagerly, so its batches can be read ahead.
                iterator._reader = None
        return iterator

    @added
    def iterate_on_host(self: Any) -> Any:
        """An iterator whose shares all stay on the host."""
        return self._iterate(None, on_host=True)

    @added
    def _prefetched(self: Any, batches: int) -> Any:
        """The shares, read ahead. It is kept, because tf.data optimizes each dataset only once."""
        if "_prefetched_shares" not in vars(self):
            shares = distributed_input.shares_of(self)
            replicas = len(self._input_workers.compute_devices_for_worker(0))
            self._prefetched_shares = shares.prefetch(batches * replicas)
        return self._prefetched_shares


class _ReadOnDemand(Iterable[Any]):
    """For a distributed dataset whose every read is an exchange, also as a function's argument.

    TensorFlow's iterators would read ahead, further on some workers than on others.
    """

    @autograph.unconverted
    def __iter__(self: Any) -> Any:
        if tf.executing_eagerly() and isinstance(self, _Dataset):
            return super().__iter__()
        with tf.device(self._input_workers.worker_devices[0]):
            source = iter(distributed_input.shares_of(self))
        devices = self._input_workers.compute_devices_for_worker(0)
        return iterators.over_host_shares(self, readers.HostShares(lambda: source, devices))

    @property
    def _type_spec(self: Any) -> Any:
        return _ReadOnDemandSpec(
            self._input_workers,
            self._element_spec,
            self._strategy,
            self._options,
            enable_get_next_as_optional=self._enable_get_next_as_optional,
        )


class _ReadOnDemandSpec(distributed_input.DatasetSpec):
    def _from_components(self, components: Any) -> Any:
        distributed = super()._from_components(components)
        mix_in(distributed, _ReadOnDemand)
        return distributed
