"""Has every worker take its rows from the chief's batches, where no seed can make them alike.

The workers settle on each batch as their pipelines read it, and so each waits for the others. All
read equally far ahead of their steps, and dropping an iterator ends its wait.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import dataset_graphs, distributed_input
from shared_vars.input import empty_shares
from shared_vars.workers.relay import Relay
from shared_vars.workers.roster import Roster

_SECONDS_TO_END = 1.0  # Longer than a call of `Relay.poll` that is waiting for another worker.
_logger = logging.getLogger("shared_vars")
_datasets = itertools.count()
_unconverted = tf.autograph.experimental.do_not_convert


def chiefs_batches(dataset: Any, roster: Roster, seed: int) -> Any:
    """The batches of the chief's `dataset`. All workers must pass the same `seed`."""
    passes, spec = _Passes(roster), dataset.element_spec

    @_unconverted
    def held_open(number: tf.Tensor) -> Any:
        signature = tf.TensorSpec([], tf.int64)
        once = tf.data.Dataset.from_generator(
            passes.open, args=[number], output_signature=signature
        )
        return once.flat_map(_unconverted(lambda x: tf.data.Dataset.from_tensors(x).repeat()))

    @_unconverted
    def settled(number: tf.Tensor, own: tf.Tensor) -> Any:
        digest = tf.fingerprint(tf.concat([own, [""]], 0)[tf.newaxis])
        types = tf.bool, tf.string
        # TensorFlow can cancel a loop between two rounds, but not a call that waits in Python.
        _, parts = tf.while_loop(
            lambda done, _: tf.logical_not(tf.reshape(done, [])),
            lambda *_: tf.numpy_function(passes.poll, [number], types),
            tf.numpy_function(passes.offer, [number, own, digest], types),
        )
        return tf.reshape(parts, [-1])

    # A random number tells each pass from every other.
    numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
    # A batch of no parts stands for the end. A worker whose data is shorter keeps offering that.
    ends = tf.data.Dataset.from_tensors(tf.zeros([0], tf.string)).repeat()
    own = dataset.map(_unconverted(_serialized)).concatenate(ends)
    batches = tf.data.Dataset.zip((numbers.flat_map(held_open), own)).map(settled)
    batches = batches.take_while(_unconverted(lambda parts: tf.size(parts) > 0))
    batches = batches.map(_unconverted(lambda parts: _parsed(spec, parts)))
    if dataset.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        batches = batches.apply(tf.data.experimental.assert_cardinality(dataset.cardinality()))
    # A parallel map would read further ahead on some workers than on others.
    options = tf.data.Options()
    options.experimental_optimization.map_parallelization = False
    return batches.with_options(options)


def read_evenly(distributed: Any, batches: Any, roster: Roster) -> None:
    """Gives a dataset that was distributed from `batches` a pipeline with the same shares.

    TensorFlow's prefetches before it drops the other workers' shares. The last worker would then
    wait for a batch that the chief has no reason to read yet.
    """
    shares = dataset_graphs.split_for_replicas(batches, distributed)
    shares = empty_shares.mended(shares.shard(len(roster.tasks), roster.rank))
    shares = shares.prefetch(1)
    distributed_input.let_none_be_empty(shares.element_spec)
    distributed_input.pipelines(distributed)[0] = shares


class _Passes:
    """The relay of each iterator over one dataset. TensorFlow's threads call the methods."""

    def __init__(self, roster: Roster) -> None:
        self._roster, self._name = roster, next(_datasets)
        self._relays: dict[int, Relay] = {}
        self._open = _open_relays()

    def open(self, number: Any) -> Iterator[Any]:
        """TensorFlow closes this generator when it destroys the iterator."""
        relay = self._relays[int(number)] = Relay(self._roster, f"{self._name}/{number}")
        self._open.add(relay)
        try:
            yield number
        finally:
            del self._relays[int(number)]
            if relay in self._open:
                self._open.discard(relay)
                relay.close()

    def offer(self, number: Any, parts: Any, digest: Any) -> tuple[bool, Any]:
        relay = self._relays[int(number)]
        if relay in self._open:
            relay.offer(list(parts), digest.tobytes().hex())
        return self.poll(number)

    def poll(self, number: Any) -> tuple[bool, Any]:
        """Whether the batch is settled, and if so its parts."""
        relay = self._relays[int(number)]
        if relay not in self._open:
            return True, np.array([], object)
        done = relay.poll()
        if done and relay.differed:
            _warn(self._roster.name(self._roster.rank))
        return done, np.array(relay.item if done else [], object)


@functools.cache
def _open_relays() -> set[Relay]:
    """At exit it is emptied, which ends each pass that is still reading ahead.

    A thread of TensorFlow's that calls Python while Python shuts down makes the process hang.
    """
    relays: set[Relay] = set()

    def end_passes() -> None:
        if relays:
            relays.clear()
            time.sleep(_SECONDS_TO_END)

    atexit.register(end_passes)
    return relays


@functools.cache
def _warn(worker: str) -> None:
    _logger.warning(
        "%s has read other batches than the chief, and uses the chief's in their place. Seed the "
        "data alike on all workers to save sending it. If each worker has data of its own, use "
        "`strategy.distribute_datasets_from_function`.",
        worker,
    )


def _serialized(*batch: Any) -> Any:
    parts = [part for part in tf.nest.flatten(batch, expand_composites=True) if part is not None]
    return tf.stack([tf.io.serialize_tensor(part) for part in parts])


def _parsed(spec: Any, parts: Any) -> Any:
    tensors = [
        tf.ensure_shape(tf.io.parse_tensor(parts[at], its.dtype), its.shape)
        for at, its in enumerate(tf.nest.flatten(spec, expand_composites=True))
    ]
    return tf.nest.pack_sequence_as(spec, tensors, expand_composites=True)
