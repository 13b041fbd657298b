# ruff: noqa: SLF001
"""What we override in TensorFlow's distributed iterators. Its own code still runs in a trace."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distributed_input
from shared_vars._tf.classes import added, mix_in
from shared_vars.input import readers


def over_host_shares(distributed: Any, shares: readers.HostShares) -> Any:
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


def over_batches(
    distributed: Any, batches: Iterator[Any], spec: Any, devices: Sequence[str]
) -> Any:
    """A distributed iterator whose eager and traced reads all take from `batches`.

    `spec` is the type of a share, and `devices` are where the shares belong.
    """
    weak_batches: Any = weakref.ref(batches)

    def for_traces() -> Any:
        with tf.init_scope(), tf.device(distributed._input_workers.worker_devices[0]):
            return iter(readers.as_dataset(weak_batches, spec))

    iterator = over_host_shares(distributed, readers.HostShares(for_traces, devices))
    mix_in(iterator, EagerIterator)
    iterator._reader, iterator._batches = None, batches
    return iterator


class EagerIterator(Iterator[Any]):
    """For a distributed iterator. It decides in Python what TensorFlow's decides with ops.

    Attributes:
        _reader: Reads this worker's shares from `tf.data`, unless all must come from `_batches`.
        _batches: Gives whole distributed batches, if that takes more than `_reader` does.
    """

    _reader: readers.Reader | None
    _batches: Iterator[Any] | None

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
        if self._reader is None or (self._batches is not None and not needs_all):
            return list(itertools.islice(self._batches, 1))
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
