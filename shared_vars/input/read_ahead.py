"""Lets several workers agree on each batch before their step takes it.

Each worker has a line of numbers for a batch: whether it has one, its digest, and its shares'
sizes. If the batch could be read while the step before it was being started, the line goes with
that step's exchange. If not, it takes an exchange of its own.
"""

from __future__ import annotations

import atexit
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from shared_vars._tf import distributed_input
from shared_vars.input.readers import Reader
from shared_vars.partition import batches
from shared_vars.workers.bulletin import SIZES, Bulletin

# A step waits this long for the next batch. It may be slow, or even wait for the step's result.
_PATIENCE = 0.02
_PATIENCE_AT_EXIT = 2.0


class Agreed(NamedTuple):
    """This worker's distributed batch, and a table of the sizes of every worker's shares."""

    batch: Any
    sizes: Any


class Source(Protocol):
    """One worker's batches.

    Attributes:
        can_agree_ahead: Whether `agree` may run on another thread, while a step runs.
        has_differed: Whether the workers read different batches last time.
    """

    can_agree_ahead: bool
    has_differed: bool

    def read(self) -> Any:
        """Reads a batch without the other workers. The result has an attribute `line`."""

    def agree(self, read: Any, lines: Any) -> Agreed | None:
        """None at the end of the data. `lines` has all workers' lines, if a step brought them."""


class OwnShares:
    """A `Source` where each worker has data of its own. It ends when all have run out."""

    can_agree_ahead = has_differed = False

    class Read(NamedTuple):
        line: list[int]
        batch: Any

    def __init__(self, reader: Reader, mesh: Any) -> None:
        self._reader, self._mesh, self._has_rows = reader, mesh, _has_rows(reader.spec)

    def read(self) -> Read:
        shares = self._reader.read()
        batch = self._reader.batch(shares)
        return self.Read([bool(shares), 0, *(sizes_of(batch) if self._has_rows else ())], batch)

    def agree(self, read: Read, lines: Any) -> Agreed | None:
        lines = self._mesh.eager_table(read.line) if lines is None else lines
        return Agreed(read.batch, lines[:, SIZES:]) if lines[:, 0].any() else None


class ClusterReader(Iterator[Any]):
    """One iterator's batches.

    Args:
        source: Where they come from.
        bulletin: What the workers send with each step.
        reads_ahead: Whether the source is only ever read through this object.
    """

    def __init__(self, source: Source, bulletin: Bulletin, reads_ahead: bool) -> None:
        self._source, self._bulletin, self._reads_ahead = source, bulletin, reads_ahead
        self._ahead: _Reading | None = None

    def __next__(self) -> Any:
        source, ahead, self._ahead = self._source, self._ahead, None
        agreed = (ahead or _Reading(source, agrees=False).run()).result()
        if agreed is None:
            raise StopIteration
        if self._reads_ahead:
            # All workers decide alike, so that their threads make the same calls.
            steps_take_lines = ahead is None or ahead.was_asked
            agrees = source.can_agree_ahead and (source.has_differed or not steps_take_lines)
            self._ahead = _Reading(source, agrees).start()
        if agreed.sizes.size:
            self._bulletin.post(_values_in(agreed.batch), agreed.sizes, self._ahead)
        return agreed.batch


class _Reading:
    """A `bulletin.NextBatch`. An error is kept until the batch is asked for.

    Args:
        source: What to read from.
        agrees: Whether to go on and agree with the other workers, without waiting for a step.

    Attributes:
        lines: All workers' lines for this batch, once a step has brought them.
        was_asked: Whether a step has asked for this worker's line.
    """

    def __init__(self, source: Source, agrees: bool) -> None:
        self._source, self._agrees = source, agrees
        self.lines: Any = None
        self.was_asked = False
        self._result: Any = None
        self._error: Exception | None = None
        self._done = threading.Event()

    def start(self) -> _Reading:
        thread = threading.Thread(target=self.run, name="shared_vars input", daemon=True)
        thread.start()
        _threads().add(thread)
        return self

    def run(self) -> _Reading:
        try:
            read = self._source.read()
            self._result = self._source.agree(read, None) if self._agrees else read
        except Exception as error:
            self._error = error
        self._done.set()
        return self

    def line(self) -> list[int] | None:
        self.was_asked = True
        is_ready = not self._agrees and self._done.wait(_PATIENCE) and self._result
        return self._result.line if is_ready else None

    def result(self) -> Agreed | None:
        self._done.wait()
        if self._error is not None:
            raise self._error
        result, self._result = self._result, None
        return result if self._agrees else self._source.agree(result, self.lines)


@functools.cache
def _threads() -> weakref.WeakSet[threading.Thread]:
    """Python waits a little for them as it exits, since one that ends later may crash it."""
    threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    @atexit.register
    def wait() -> None:
        for thread in list(threads):
            thread.join(_PATIENCE_AT_EXIT)

    return threads


def sizes_of(batch: Any) -> list[int]:
    """What the other workers' steps need to know of this worker's shares."""
    return list(map(int, batches.share_sizes(_values_in(batch))))


def no_sizes(spec: Any, replicas: int) -> list[int]:
    """As many zeros as `sizes_of` gives numbers. Shares that have no rows have no sizes."""
    if not _has_rows(spec):
        return []
    empty = [x for x in tf.nest.flatten(distributed_input.empty_share(spec)) if x is not None]
    return [0] * len(batches.share_sizes(empty)) * replicas


def _has_rows(spec: Any) -> bool:
    specs = [x for x in tf.nest.flatten(spec) if x.value_type is not type(None)]
    return bool(specs) and all(map(batches.rank_of, specs))


def _values_in(batch: Any) -> list[Any]:
    values = [x for x in tf.nest.flatten(batch) if isinstance(x, distributed_input.PerReplica)]
    return [x for x in values if x.values[0] is not None]
