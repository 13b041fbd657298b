"""What the workers tell each other with the gradients of a step, so that it costs no exchange.

Each worker's note says which step it is running, which flags it has raised, and what its next batch
is like. The notes of all workers come back from the step as a table, with a line for each.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

HEADER = 3  # A note has so many numbers before those that describe the next batch.
_steps = itertools.count(1)


class Source(Protocol):
    """Where a batch came from. It hangs on each of the batch's values as `shared_vars_source`.

    Attributes:
        values: The batch's distributed values, in order.
        share_sizes: What each worker has said of its part of this batch.
    """

    values: Sequence[Any]
    share_sizes: Any

    def next_line(self) -> Sequence[int] | None:
        """Whether this worker has another batch, and its shares' sizes. None if not known yet."""

    def deliver(self, lines: Any) -> None:
        """Takes all workers' `next_line`."""


class Bulletin:
    """One strategy's notes.

    Attributes:
        flags: The bits that this worker has raised. They go with every step.
        step: A number for the latest step, which is the same on all workers, and used only once.
    """

    def __init__(self) -> None:
        self.flags = self.step = 0
        self._heard: int | None = None

    def note(self, step: int, source: Source | None, length: int) -> list[int]:
        """This worker's note, with `length` numbers on the next batch. `step` is a digest."""
        line = None if source is None else source.next_line()
        return [step, self.flags, line is not None, *([0] * length if line is None else line)]

    def read(self, table: Any, source: Source | None) -> None:
        """Takes in all workers' notes.

        Raises:
            RuntimeError: They were not running the same step.
        """
        require_same_step(table[:, 0])
        self.step = next(_steps)
        self._heard = functools.reduce(operator.or_, table[:, 1].tolist(), self._heard or 0)
        if source is not None and table[:, 2].all():
            source.deliver(table[:, HEADER:])

    def clear(self) -> None:
        self.flags, self._heard = 0, None

    def take_flags(self) -> int | None:
        """The flags that came with the steps since the last call. None if no step carried any."""
        heard, self._heard = self._heard, None
        return heard


def bulletin_of(strategy: Any) -> Bulletin:
    return vars(strategy.extended).setdefault("shared_vars_bulletin", Bulletin())


def source_of(values: Sequence[Any]) -> Source | None:
    """The source of a call's distributed values, if they are exactly one batch of an iterator."""
    source = getattr(values[0], "shared_vars_source", None) if values else None
    if source is None or len(source.values) != len(values):
        return None
    return source if all(map(operator.is_, source.values, values)) else None


def require_same_step(digests: Any) -> None:
    others = np.flatnonzero(digests != digests[0]).tolist()
    if others:
        raise RuntimeError(
            f"Worker {others[0]} is running another step than the chief, or one that exchanges "
            "other tensors. Every worker must run the same steps of the same model, in one order."
        )
