"""Checks each batch that the workers read, and has them follow the chief where they differ."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from shared_vars._tf import distributed_input
from shared_vars.input import comparing, read_ahead
from shared_vars.input.comparing import Sample
from shared_vars.input.dividing import Cutter
from shared_vars.input.read_ahead import Agreed
from shared_vars.partition.batches import Pieces
from shared_vars.workers.bulletin import SIZES
from shared_vars.workers.relay import Relay
from shared_vars.workers.roster import Roster

_FAILED = -1  # In place of the flag that says whether a worker has another batch.
_OPEN_PASSES = 1024  # So many passes over one dataset have a relay each.
# An endless pass is checked when so many of its batches have differed.
_ENDLESS_CHECKS = frozenset(2**n for n in range(4, 40))
_logger = logging.getLogger("shared_vars")
_datasets = itertools.count()


@dataclasses.dataclass(eq=False)
class DealtRows:
    """A dataset that every worker reads, and of which each keeps its own rows.

    Attributes:
        roster: The workers.
        cutter: Cuts their shares.
        spec: The type of a share.
        pipeline: See `Cutter.pipeline`.
        finish: Turns the pipeline's whole batch into one that can be cut, if it is not yet.
        is_same_data: Whether the workers are known to read the same data, whatever they make of it.
        length: The number of batches, or less than 0 if it is not known.
    """

    roster: Roster
    cutter: Cutter
    spec: Any
    pipeline: Any
    finish: Callable[[Any], Any] | None = None
    is_same_data: bool = False
    length: int = -1
    relays: Iterator[int] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        first = next(_datasets) * _OPEN_PASSES
        self.relays = itertools.cycle(range(first, first + _OPEN_PASSES))

    @functools.cached_property
    def shares_by_worker(self) -> Any:
        """A function of the whole batch. All workers' shares come from one run of the maps."""
        cutter, finish = self.cutter, self.finish

        def cut(whole: Any) -> Any:
            batch = finish(whole) if finish else whole
            return [cutter.shares(batch, rank) for rank in range(cutter.workers)]

        with tf.device("CPU:0"):
            return tf.function(cut, autograph=False).get_concrete_function(
                self.pipeline.element_spec[1]
            )


class _Read(NamedTuple):
    line: list[int]
    whole: Any = None
    shares: Any = None
    error: Exception | None = None


class Pass:
    """A `read_ahead.Source` for one pass over a dataset.

    Args:
        rows: The dataset.
        devices: Where this worker's shares belong.
        length: The number of batches, if the reader knows it and the dataset does not.
    """

    can_agree_ahead = True

    def __init__(self, rows: DealtRows, devices: Sequence[str], length: int | None = None) -> None:
        self._rows, self._devices, self._roster = rows, devices, rows.roster
        self._length = rows.length if length is None else length
        self.spec, self.has_differed = rows.spec, False
        with tf.device("CPU:0"):
            self._iterator = iter(rows.pipeline)
        self._no_sizes = read_ahead.no_sizes(rows.spec, len(devices))
        self._count = self._followed = 0
        columns = tf.nest.flatten(rows.pipeline.element_spec[1])
        self._samples = [Sample() for x in columns if x.value_type is not type(None)]
        self._error: Exception | None = None

    @functools.cached_property
    def _relay(self) -> Relay:
        return Relay(self._roster, next(self._rows.relays))

    def read(self) -> _Read:
        try:
            with tf.device("CPU:0"):
                digest, whole, shares = self._iterator.get_next()
        except tf.errors.OutOfRangeError:
            return _Read([0, self._length, *self._no_sizes])
        except tf.errors.OpError as error:  # The other workers must hear of it first.
            return _Read([_FAILED, 0, *self._no_sizes], error=error)
        line = [1, int(digest) ^ self._length, *self._sizes(shares)]
        return _Read(line, whole, self._on_devices(shares))

    def agree(self, read: _Read, lines: Any) -> Agreed | None:
        """Raises an error on all workers if one has failed, or if they have data of their own."""
        if self._error is not None:
            raise self._error
        if lines is None and not self.has_differed:
            lines = self._relay.gather(read.line)
        if lines is not None and read.error is None and _are_equal(lines[:, :SIZES]):
            shares, sizes = read.shares, lines[:, SIZES:]
        else:
            shares, sizes = self._follow(read)
        self._count += 1
        if self._followed and (shares is None or self._count == self._length):
            self._compare_rows(
                comparing.is_own_pass, "in a whole pass, no column had the same rows"
            )
            self._followed = 0
        elif self.has_differed and self._followed in _ENDLESS_CHECKS:
            self._compare_rows(comparing.repeats_own_rows, "it repeats rows of its own")
        return None if shares is None else Agreed(self._batch(shares), sizes)

    def _follow(self, read: _Read) -> tuple[Any, Any]:
        """This worker's shares of the chief's batch, and the sizes of all workers' shares."""
        roster, workers = self._roster, self._rows.cutter.workers
        count = 2 * len(comparing.tensors_in(self.spec)) * len(self._devices)
        offer = np.zeros([workers, len(self._no_sizes) + count], np.int64)
        if roster.rank == 0 and read.shares is not None:
            try:
                with tf.device("CPU:0"):
                    by_worker = self._rows.shares_by_worker(read.whole)
            except tf.errors.OpError as error:
                read = _Read([_FAILED, 0, *self._no_sizes], error=error)
            else:
                pieces = [[], *(_serialized(shares) for shares in by_worker[1:])]
                for line, shares, own in zip(offer, by_worker, pieces):
                    line[:] = *self._sizes(shares), *(map(len, own) if own else [0] * count)
        table = self._relay.gather([self._length, *read.line, *offer.ravel()])
        lengths, lines, offer = np.split(table, [1, 1 + len(read.line)], 1)
        self._require_health(read, lengths[:, 0], lines[:, 0])
        self.has_differed = not _are_equal(lines[:, :SIZES])
        if not self.has_differed:
            return read.shares, lines[:, SIZES:]

        sizes, byte_counts = np.split(offer[0].reshape(workers, -1), [len(self._no_sizes)], 1)
        shares = None
        if lines[0, 0] and roster.rank == 0:
            shares = by_worker[0]
            for rank in range(1, workers):
                self._relay.send(rank, pieces[rank])
        elif lines[0, 0]:
            _warn(roster.name(roster.rank))
            received = self._relay.receive(byte_counts[roster.rank].tolist())
            shares = _parsed((self.spec,) * len(self._devices), received, self._relay.device)
        self._followed += 1
        if not self._rows.is_same_data:  # Equal batches would add the same to every sample.
            columns = (x for x in tf.nest.flatten(read.whole) if x is not None)
            for sample, column in zip(self._samples, columns):
                sample.add(column)
        return shares and self._on_devices(shares), sizes

    def _require_health(self, read: _Read, lengths: Any, flags: Any) -> None:
        """A pass that has failed stays so, since the workers may have lost different rows."""
        roster = self._roster
        for rank in np.flatnonzero(lengths != lengths[0])[:1]:
            cause = f"it has {_batches(lengths[rank])}, and not {_batches(lengths[0])}"
            self._error = comparing.own_data_error(roster, rank, cause)
        for rank in np.flatnonzero(flags == _FAILED)[:1]:
            text = f"{roster.name(rank)} has failed to read its next batch. See its error for why."
            self._error = read.error or tf.errors.UnavailableError(None, None, text)
        if self._error is not None:
            raise self._error

    def _compare_rows(self, is_own_data: Callable[[Any, Any], bool], cause: str) -> None:
        if self._rows.is_same_data:
            return
        table = self._relay.gather([x for sample in self._samples for x in sample.numbers()])
        samples = [[*map(Sample.from_numbers, np.split(x, len(self._samples)))] for x in table]
        for rank in range(1, len(samples)):
            if samples[rank] != samples[0] and is_own_data(samples[rank], samples[0]):
                self._error = comparing.own_data_error(self._roster, rank, cause)
                raise self._error

    def _on_devices(self, shares: Sequence[Any]) -> list[Any]:
        return [_moved(share, device) for share, device in zip(shares, self._devices)]

    def _batch(self, shares: Sequence[Any]) -> Any:
        return tf.nest.map_structure(lambda *x: Pieces(x), *shares)

    def _sizes(self, shares: Sequence[Any]) -> list[int]:
        return read_ahead.sizes_of(self._batch(shares)) if self._no_sizes else []


def _are_equal(lines: Any) -> bool:
    return bool((lines == lines[0]).all())


def _batches(length: int) -> str:
    return f"{length} batches" if length >= 0 else "an unknown or endless number of batches"


def _moved(share: Any, device: str) -> Any:
    def move(tensor: Any) -> Any:
        return None if tensor is None else distributed_input.moved(tensor, device)

    with tf.device(device):
        return tf.nest.map_structure(move, share, expand_composites=True)


def _serialized(shares: Any) -> list[Any]:
    """Two arrays of bytes for each tensor: its shape, and its values. Numbers are not copied."""
    arrays = []
    for tensor in comparing.tensors_in(shares):
        is_text = tensor.dtype == tf.string
        values = np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), "u1") if is_text else tensor
        arrays += [np.array(tensor.shape, np.int64), np.asarray(values).reshape(-1)]
    return [array.view(np.uint8) for array in arrays]


def _parsed(spec: Any, arrays: Sequence[Any], device: str) -> Any:
    tensors = []
    for its, shape, values in zip(comparing.tensors_in(spec), arrays[::2], arrays[1::2]):
        if its.dtype == tf.string:
            tensors.append(tf.io.parse_tensor(values.tobytes(), tf.string))
        else:
            array = values.view(its.dtype.as_numpy_dtype).reshape(shape.view(np.int64))
            tensors.append(distributed_input.tensor_on(device, array))
    return tf.nest.pack_sequence_as(spec, tensors, expand_composites=True)


@functools.cache
def _warn(worker: str) -> None:
    _logger.warning(
        "The workers have read different batches, so %s takes its rows from the chief. Seed the "
        "data alike on all workers to save sending them. If each worker has data of its own, use "
        "`strategy.distribute_datasets_from_function`.",
        worker,
    )
