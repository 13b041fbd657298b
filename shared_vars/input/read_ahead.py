"""Lets several workers agree on each batch: whether any has one, and what shapes their shares have.

That takes an exchange, unless a worker could read the batch while the step before it was being
started. What it has to say then went with that step's gradients.
"""

from __future__ import annotations

import threading
from typing import Any

import tensorflow as tf

from shared_vars._tf import distributed_input
from shared_vars.input.readers import Reader
from shared_vars.partition import batches
from shared_vars.workers.bulletin import Bulletin

# A step waits this long for the next batch. It may be slow, or even wait for the step's result.
_PATIENCE = 0.02


class ClusterReader:
    """One iterator's batches.

    Args:
        reader: Reads this worker's shares.
        mesh: The workers.
        bulletin: What they send with each step.
        reads_ahead: Whether the iterator is only ever read through this object.
    """

    def __init__(self, reader: Reader, mesh: Any, bulletin: Bulletin, reads_ahead: bool) -> None:
        self._reader, self._mesh, self.reads_ahead = reader, mesh, reads_ahead
        self._bulletin = bulletin
        specs = [x for x in tf.nest.flatten(reader.spec) if x.value_type is not type(None)]
        self._has_rows = bool(specs) and all(map(batches.rank_of, specs))
        self._ahead: _Reading | None = None

    def next(self) -> Any:
        """The next batch, in a list, or an empty list once no worker has one."""
        reading, self._ahead = self._ahead or _Reading(self, in_thread=False), None
        batch, line = reading.result()
        lines = self._mesh.eager_table(line) if reading.lines is None else reading.lines
        if not lines[:, 0].any():
            return []
        if self._has_rows:
            self._ahead = _Reading(self, in_thread=True) if self.reads_ahead else None
            self._bulletin.post(_values_in(batch), lines[:, 1:], self._ahead)
        return [batch]

    def read(self) -> tuple[Any, list[int]]:
        """This worker's next batch, which may have no rows, and its line for the others."""
        shares = self._reader.read()
        batch = self._reader.batch(shares)
        share_sizes = (
            [*map(int, batches.share_sizes(_values_in(batch))), 0] if self._has_rows else []
        )
        return batch, [bool(shares), *share_sizes]


class _Reading:
    """One read. An error is kept until the batch is asked for.

    Attributes:
        lines: All workers' lines for this batch, once a step has brought them.
    """

    def __init__(self, reader: ClusterReader, in_thread: bool) -> None:
        self.lines: Any = None
        self._result: Any = None
        self._error: Exception | None = None
        self._done = threading.Event()
        if in_thread:
            threading.Thread(target=self._read, args=[reader], daemon=True).start()
        else:
            self._read(reader)

    def _read(self, reader: ClusterReader) -> None:
        try:
            self._result = reader.read()
        except Exception as error:
            self._error = error
        self._done.set()

    def line(self) -> list[int] | None:
        return self._result[1] if self._done.wait(_PATIENCE) and self._result else None

    def result(self) -> tuple[Any, list[int]]:
        self._done.wait()
        if self._error is not None:
            raise self._error
        result, self._result = self._result, None
        return result


def _values_in(batch: Any) -> list[Any]:
    values = [x for x in tf.nest.flatten(batch) if isinstance(x, distributed_input.PerReplica)]
    return [x for x in values if x.values[0] is not None]
