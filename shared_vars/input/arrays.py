# ruff: noqa: SLF001
"""Slices NumPy arrays into shares in Python, which for CPUs costs far less than `tf.data` does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import autograph, distribute, distributed_input, keras_trainer
from shared_vars.input import datasets, iterators
from shared_vars.partition.batches import Pieces


def can_slice(strategy: Any, arrays: Sequence[Any]) -> bool:
    """Whether these are plain arrays of numbers, for several CPUs of one machine.

    Accelerators keep TensorFlow's pipelines, which copy the next share while a step runs.
    """
    devices = strategy.extended.worker_devices
    return (
        len(devices) == distribute.replica_count(strategy) > 1
        and all(tf.DeviceSpec.from_string(device).device_type == "CPU" for device in devices)
        and all(type(x) in (np.ndarray, np.memmap) for x in arrays)
        and all(x.ndim and x.size and x.dtype.isnative and x.dtype.kind in "biuf" for x in arrays)
    )


class SlicedArrays(tf.distribute.DistributedDataset):
    """The batches of a nest of arrays, in their order, for Keras to read.

    It has the attributes of TensorFlow's class that an iterator is made from. `peek` is for
    Keras's look at the first batch.
    """

    def __init__(
        self, strategy: Any, peek: datasets.KerasReading, arrays: Any, batch_size: int
    ) -> None:
        self._strategy, self._peek = strategy, peek
        self._arrays, self._batch_size = arrays, batch_size
        self._devices = strategy.extended.worker_devices
        self._spec = _share_spec(arrays, batch_size, len(self._devices))
        self._element_spec = distributed_input.spec_of_batch(strategy, self._spec)
        self._input_workers, self._options = strategy.extended._input_workers, None
        self._cardinality = -(-len(tf.nest.flatten(arrays)[0]) // batch_size)
        self._enable_get_next_as_optional = True

    @autograph.unconverted
    def __iter__(self) -> Any:
        caller = keras_trainer.caller()
        return self._peek(caller, self) if caller and caller.peeks else self.iterate_on_host()

    def iterate_on_host(self) -> Any:
        batches = _batches(self._arrays, self._batch_size, self._devices)
        return iterators.over_batches(self, batches, self._spec, self._devices)


def _share_spec(arrays: Any, batch_size: int, replicas: int) -> Any:
    """The type of a share. As in TensorFlow's, the rows are known only if they never vary."""

    def spec(array: Any) -> tf.TensorSpec:
        varies = len(array) % batch_size or batch_size % replicas
        rows = None if varies else batch_size // replicas
        return tf.TensorSpec([rows, *array.shape[1:]], array.dtype)

    return tf.nest.map_structure(spec, arrays)


def _batches(arrays: Any, batch_size: int, devices: Sequence[str]) -> Iterator[Any]:
    """The distributed batches of a nest of arrays, cut as TensorFlow would cut them."""
    columns = tf.nest.flatten(arrays)
    for start in range(0, len(columns[0]), batch_size):
        values = []
        for column in columns:
            rows = column[start : start + batch_size]
            most = -(-len(rows) // len(devices))
            shares = (rows[at * most : (at + 1) * most] for at in range(len(devices)))
            values.append(Pieces([*map(distributed_input.tensor_on, devices, shares)]))
        yield tf.nest.pack_sequence_as(arrays, values)
