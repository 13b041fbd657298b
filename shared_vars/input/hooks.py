"""All that we override in TensorFlow's distributed datasets and iterators.

They stay TensorFlow's objects, and its code runs whenever a function is being traced. Each mixin
has the first base of the class that it is for, or Python would refuse to change an object's class.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Optional

import tensorflow as tf

from shared_vars._tf import autograph, distributed_input, keras_trainer
from shared_vars._tf.classes import added, mix_in
from shared_vars.input import empty_shares, following, read_ahead, readers, same_weights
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
        source = following.Pass(weak_rows(), hosts * weak_rows().dealer.local)
        return iter(read_ahead.ClusterReader(source, bulletin, reads_ahead=True))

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
        hosts = (distributed_input.full_name(host),) * len(devices)
        devices = hosts if on_host else devices
        if self._rows is not None:
            length = None if caller is None else caller.data_adapter.num_batches
            return _over_pass(self, following.Pass(self._rows, devices, length), hosts)
        if {tf.DeviceSpec.from_string(device).device_type for device in devices} == {"CPU"}:
            with tf.device(host):
                source = iter(self._prefetched(options.experimental_per_replica_buffer_size))
            iterator: Any = _host_iterator(self, readers.HostShares(lambda: source, devices))
            sources = [source] * len(devices)
        else:
            # TensorFlow's pipelines copy the next share to each device while a step runs.
            iterator = super().__iter__()
            sources = iterator._iterators[0]._iterator._device_iterators
        mix_in(iterator, EagerIterator)
        has_peers = self._strategy.extended._in_multi_worker_mode()
        is_cut = hasattr(self, "_cloned_datasets") and not has_peers  # From one whole batch.
        kind = Pieces if is_cut else distributed_input.PerReplica
        wrap = kind if distributed_input.always_wraps(self._strategy) else None
        iterator._reader = readers.Reader(sources, devices, wrap)
        iterator._cluster = None
        if has_peers:
            own = read_ahead.OwnShares(iterator._reader, Mesh(self._strategy))
            bulletin = bulletin_of(self._strategy)
            iterator._cluster = read_ahead.ClusterReader(own, bulletin, caller is not None)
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


def _host_iterator(distributed: Any, shares: readers.HostShares) -> Any:
    iterator = distributed_input.Iterator(
        distributed._input_workers,
        [shares],
        distributed._strategy,
        cardinality=distributed._cardinality,
        enable_get_next_as_optional=distributed._enable_get_next_as_optional,
        options=distributed._options,
    )
    iterator._element_spec = distributed._element_spec
    mix_in(iterator, _HostIterator)
    return iterator


def _over_pass(distributed: Any, source: following.Pass, hosts: Sequence[str]) -> Any:
    """An iterator whose eager and traced reads all go through one `ClusterReader`."""
    reader = read_ahead.ClusterReader(source, bulletin_of(distributed._strategy), reads_ahead=True)
    weak_reader: Any = weakref.ref(reader)

    def for_traces() -> Any:
        source.devices = hosts  # A trace copies the shares to their devices itself.
        with tf.init_scope(), tf.device(hosts[0]):
            return iter(readers.as_dataset(lambda: iter(weak_reader()), source.spec))

    iterator = _host_iterator(distributed, readers.HostShares(for_traces, source.devices))
    mix_in(iterator, EagerIterator)
    iterator._cluster = reader
    return iterator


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
        return _host_iterator(self, readers.HostShares(lambda: source, devices))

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


class EagerIterator(Iterator[Any]):
    """For a distributed iterator. It decides in Python what TensorFlow's decides with ops."""

    _reader: readers.Reader
    _cluster: read_ahead.ClusterReader | None

    @autograph.unconverted
    def get_next(self: Any, name: str | None = None) -> Any:
        if not distributed_input.is_synchronous() or not self._in_own_context():
            return super().get_next(name)  # type: ignore[misc]
        for batch in self._next(needs_all=not self._enable_get_next_as_optional):
            return batch
        raise tf.errors.OutOfRangeError(None, None, "End of sequence")

    @autograph.unconverted
    def get_next_as_optional(self: Any) -> Any:
        if not distributed_input.is_synchronous():
            return super().get_next_as_optional()  # type: ignore[misc]
        is_endless = self._cardinality == tf.data.INFINITE_CARDINALITY
        for batch in self._next(needs_all=is_endless):
            return Present(batch)
        if is_endless:  # An endless repeat of nothing ends.
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        return tf.experimental.Optional.empty(self._element_spec)

    @functools.cached_property
    def has_open_rows(self: Any) -> bool:
        """Whether the dataset's type leaves a share's number of rows unknown."""
        specs = tf.nest.flatten(self.element_spec, expand_composites=True)
        shapes = (x.shape for x in specs if isinstance(x, tf.TensorSpec) and x.shape.rank)
        return any(shape[0] is None for shape in shapes)

    @added
    def _in_own_context(self: Any) -> bool:
        """False in a replica or another strategy's scope, where TensorFlow raises an error."""
        return not tf.distribute.has_strategy() or (
            tf.distribute.get_strategy() is self._strategy
            and tf.distribute.in_cross_replica_context()
        )

    @added
    def _next(self: Any, needs_all: bool) -> list[Any]:
        """The next batch, in a list, or an empty list at the end of the data.

        With `needs_all`, TensorFlow knows that every replica's data ends at once.
        """
        if self._cluster is not None and (self._cluster.reads_ahead or not needs_all):
            return self._cluster.next()
        shares = self._reader.read()
        found = self._reader.is_full(shares) if needs_all else shares
        return [self._reader.batch(shares)] if found else []


class _HostIterator(Iterator[Any]):
    """For a distributed iterator over `HostShares`, so that it can be a function's argument."""

    @property
    def _type_spec(self: Any) -> Any:
        return _HostIteratorSpec(
            self._input_workers,
            self._element_spec,
            self._strategy,
            self._options,
            self._cardinality,
            self._enable_get_next_as_optional,
        )


class _HostIteratorSpec(distributed_input.IteratorSpec):
    @property
    def _component_specs(self) -> Any:
        share = tf.nest.map_structure(distributed_input.first_spec, self._element_spec)
        return [tf.data.IteratorSpec(share)]

    def _to_components(self, value: Any) -> Any:
        return [value._iterators[0].iterator]

    def _from_components(self, components: Any) -> Any:
        devices = self._input_workers.compute_devices_for_worker(0)
        iterator = super()._from_components([readers.HostShares(lambda: components[0], devices)])
        mix_in(iterator, _HostIterator)
        return iterator


class Present(distributed_input.Optional):
    """An Optional that holds a batch. Its tensor is made only if a function needs it."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    @autograph.unconverted
    def has_value(self, name: str | None = None) -> Any:
        return readers.true()

    @autograph.unconverted
    def get_value(self, name: str | None = None) -> Any:
        return self._batch

    @functools.cached_property
    def _packed(self) -> Any:
        with tf.init_scope():
            return tf.experimental.Optional.from_value(self._batch)

    @property
    def _variant_tensor(self) -> Any:
        return self._packed._variant_tensor

    @property
    def _element_spec(self) -> Any:
        return self._packed.element_spec
