"""Messages between workers, sent with TensorFlow's collectives and bounded in time.

The collectives have a group of their own, so a worker that waits here is never paired with one
that has gone on to reduce gradients.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import cluster
from shared_vars.workers import coordination
from shared_vars.workers.roster import Roster
from shared_vars.workers.watchdog import watchdog_of

DEFAULT_TIMEOUT = 300.0
BATCH_BYTES = 64 * 2**20  # About as much as is worth putting in one broadcast.

_FRAME_WORDS = 128
_FRAME_KEY = 1  # Frames all have one shape, so TensorFlow need resolve only one instance for them.
_EXITING = "exiting"
_SAME_CALLS = "Every worker must make the same variables and calls, in the same order."

_known: weakref.WeakKeyDictionary[Any, Peers] = weakref.WeakKeyDictionary()


def peers_of(strategy: Any, timeout: float = DEFAULT_TIMEOUT) -> Peers | None:
    """A strategy's workers, if it has several. The first call for a strategy sets the timeout."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return None
    if strategy not in _known:
        roster = Roster.of(strategy.cluster_resolver)
        if roster is None:
            return None
        _known[strategy] = Peers(roster, cluster.new_group(strategy.extended), timeout)
    return _known[strategy]


class Peers:
    """One worker's line to the others. All must make the same calls in the same order.

    A call fails if the others do not make it within the timeout. One that is `patient` waits as
    long as a step would, and is for places where another worker may have work of its own to do.

    Attributes:
        roster: Who is in the cluster.
        seeds: The chief's is the source of the seeds that all workers share.
        before_exchange: Sends what has been put off, so that it keeps its place in the order.
    """

    def __init__(self, roster: Roster, group_key: int, timeout: float) -> None:
        self.roster = roster
        self.seeds = random.Random()
        self.before_exchange: Callable[[], None] = lambda: None
        self._me = roster.name(roster.rank)
        self._timeout = timeout
        self._device = "/job:{}/task:{}/device:CPU:0".format(*roster.tasks[roster.rank])
        # Given only tensors, an eager op takes TensorFlow's fast path.
        with tf.init_scope(), tf.device(self._device):
            size, group, self._frame_key = map(
                tf.constant, (len(roster.tasks), group_key, _FRAME_KEY)
            )
        self._group = {"group_size": size, "group_key": group}
        self._keys = itertools.count(_FRAME_KEY + 1)
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._watchdog = watchdog_of(roster)

    def exchange(self, topic: str, value: Any, doing: str, *, patient: bool = False) -> list[Any]:
        """Every worker's `value`, by rank, after a trip through JSON.

        Args:
            topic: The kind of message, which must be the same on all workers.
            value: This worker's contribution.
            doing: Completes "worker 1 is ..." in errors.
            patient: Whether to wait beyond the timeout.
        """
        self.before_exchange()
        with self._waiting(doing, patient):
            messages = self._gather([topic, doing, value])
        topics, activities, values = zip(*messages)
        if len(set(topics)) > 1:
            lines = [f"  {self.roster.name(r)} is {text}" for r, text in enumerate(activities)]
            text = "\n".join(["The workers are out of step.", *lines, _SAME_CALLS])
            raise tf.errors.UnavailableError(None, None, text)
        return list(values)

    def from_chief(
        self,
        reads: Sequence[Callable[[], Any]],
        doing: str,
        *,
        patient: bool = False,
        any_shape: bool = False,
    ) -> Iterator[tuple[int, Any]]:
        """The position and the chief's value of each array that is not the same on all workers.

        It takes one exchange of digests, and one broadcast for each batch of arrays that differ.
        Every worker must iterate to the end.

        Args:
            reads: Each gives one of this worker's arrays, so that few are in memory at a time.
            doing: As for `exchange`.
            patient: As for `exchange`.
            any_shape: Whether the chief's arrays may have other shapes than this worker's.

        Raises:
            ValueError: The workers' arrays differ in number, dtype or shape.
        """
        digests, dtypes, layout = [], [], []
        for read in reads:
            array = np.asarray(read())
            digests.append([hashlib.sha256(array.tobytes()).hexdigest()[:32], array.shape])
            dtypes.append(array.dtype)
            layout.append([array.dtype.name, None if any_shape else array.shape])
        layouts, by_worker = zip(
            *self.exchange("digests", [layout, digests], doing, patient=patient)
        )
        if any(each != layouts[0] for each in layouts):
            counts = (f"{self.roster.name(r)} has {len(each)}" for r, each in enumerate(layouts))
            raise ValueError(
                f"The workers are {doing}, and must have the same variables in the same order. "
                f"Theirs differ in number, dtype or shape: {', '.join(counts)}."
            )
        shapes = [shape for _, shape in by_worker[0]]
        sizes = {
            at: math.prod(shapes[at]) * dtypes[at].itemsize
            for at, (chiefs, *others) in enumerate(zip(*by_worker))
            if any(each != chiefs for each in others)
        }
        for batch in _batches(sizes):
            sent = (np.asarray(reads[at]()).tobytes() for at in batch if self.roster.rank == 0)
            data = self._broadcast(b"".join(sent), sum(sizes[at] for at in batch), doing)
            start = 0
            for at in batch:
                values = memoryview(data)[start : start + sizes[at]]
                yield at, np.frombuffer(values, dtypes[at]).reshape(shapes[at])
                start += sizes[at]

    def _broadcast(self, data: bytes, size: int, doing: str) -> bytes:
        """The chief's `data`, which has `size` bytes. Only the chief's argument is read."""
        count = size // 4 + 1
        with self._waiting(doing):
            common = {**self._group, "instance_key": next(self._keys)}
            if self.roster.rank == 0:
                tf.raw_ops.CollectiveBcastSendV2(input=_words(data, count), **common).numpy()
                return data
            words = tf.raw_ops.CollectiveBcastRecvV2(shape=[count], T=tf.int32, **common)
            return words.numpy().tobytes()[:size]

    def leave(self, patience: float) -> None:
        """Waits a little for the others to exit too, or else makes their collectives fail.

        TensorFlow takes a clean exit for good news, and lets the others wait for ever.
        """
        if os.getpid() != self._process:
            return
        error = getattr(sys, "last_value", None)
        cause = "" if error is None else f" with {type(error).__name__}: {str(error)[:500]}"
        reason = f"{self._me} has exited{cause or '.'}"
        with contextlib.suppress(tf.errors.OpError), self._bounded(_EXITING, patience, reason):
            while True:
                messages = self._gather([_EXITING, _EXITING + cause, None])
                if all(topic == _EXITING for topic, _, _ in messages):
                    return

    def _gather(self, message: Any) -> list[Any]:
        data = json.dumps([self.roster.rank, message]).encode()

        def gather(count: int, key: Any) -> Any:
            row = tf.constant(np.append(np.int32(len(data)), _words(data, count))[np.newaxis])
            return tf.raw_ops.CollectiveGatherV2(
                input=row, instance_key=key, ordering_token=[], **self._group
            ).numpy()

        rows = gather(_FRAME_WORDS, self._frame_key)
        needed = int(rows[:, 0].max()) // 4 + 1
        if needed > _FRAME_WORDS:
            rows = gather(needed, next(self._keys))
        ranked = dict(json.loads(row[1:].tobytes()[: row[0]]) for row in rows)
        return [ranked[rank] for rank in range(len(rows))]

    def _waiting(
        self, doing: str, patient: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        pair = len(self.roster.tasks) == 2
        absent = self.roster.name(1 - self.roster.rank) if pair else "at least one other worker"
        reason = (
            f"{self._me} is {doing}, and {absent} has not done the same in {self._timeout:g} s. "
            f"{_SAME_CALLS} If a worker is only slow, raise the strategy's `timeout`."
        )
        return self._bounded(doing, math.inf if patient else self._timeout, reason)

    @contextlib.contextmanager
    def _bounded(self, doing: str, seconds: float, reason: str) -> Iterator[None]:
        """Runs collectives eagerly, and aborts the cluster for `reason` if they take too long.

        The ops' own timeout would give no reason, and leave a sleeping thread after every call.
        """
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            coordination.abort(self.roster, reason)

        deadline = self._watchdog.deadline(seconds, expire)
        eagerly = contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope()
        try:
            with self._lock, eagerly, tf.device(self._device), deadline:
                yield
        except tf.errors.OpError as error:
            if expired.is_set():
                raise tf.errors.UnavailableError(None, None, reason) from None
            text = f"{self._me} is {doing}, but the cluster has failed: {error.message}"
            raise tf.errors.UnavailableError(None, None, text) from error


class OnlyWorker(Peers):
    """For a process that has no peers, so that the same code serves it."""

    def __init__(self) -> None:
        self.roster, self.seeds = Roster((("worker", 0),), ("",), 0), random.Random()

    def exchange(self, topic: str, value: Any, doing: str, *, patient: bool = False) -> list[Any]:
        return [value]


def _batches(sizes: dict[int, int]) -> Iterator[list[int]]:
    batch, total = [], 0
    for at, size in sizes.items():
        batch.append(at)
        total += size
        if total >= BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _words(data: bytes, count: int) -> Any:
    """The data, cut or padded to `count` integers, since collectives carry no bytes."""
    return np.frombuffer(data[: 4 * count].ljust(4 * count, b"\0"), np.int32)
