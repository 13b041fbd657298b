"""What the workers tell each other with the gradients of a step, so that it costs no exchange.

Each worker's message says which flags it has raised, and what its next batch is like. The messages
of all workers come back from the step as a table, with a line for each.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from shared_vars._tf.distributed_input import PerReplica

SIZES = 2  # Where the sizes begin in a worker's line on a batch.
_steps = itertools.count(1)
_bulletins: weakref.WeakKeyDictionary[Any, Bulletin] = weakref.WeakKeyDictionary()


class NextBatch(Protocol):
    """A batch that is being read while the step before it runs.

    Attributes:
        lines: Is given all workers' `line`, if each had one.
    """

    lines: Any

    def line(self) -> Sequence[int] | None:
        """Whether this worker has the batch, its digest, and its shares' sizes. None if unknown."""


class Bulletin:
    """One strategy's messages.

    Attributes:
        flags: The bits that this worker has raised. They go with every step.
        step: A number for the latest step, which is the same on all workers, and used only once.
    """

    def __init__(self) -> None:
        self.flags = self.step = 0
        self._heard: int | None = None
        self._messages: weakref.WeakKeyDictionary[Any, StepMessage] = weakref.WeakKeyDictionary()

    def post(self, values: Sequence[Any], share_sizes: Any, following: NextBatch | None) -> None:
        """Prepares the message for a step on the batch that has these distributed values."""
        self._messages[values[0]] = StepMessage(self, values, share_sizes, following)

    def message_for(self, values: Sequence[Any]) -> StepMessage | None:
        """The message for a step on these values, if they are exactly one batch of an iterator."""
        if not values or not isinstance(values[0], PerReplica):
            return None
        message = self._messages.get(values[0])
        return message if message is not None and message.is_for(values) else None

    def hear(self, flags: Sequence[int]) -> None:
        """Takes the flags that came with a step."""
        self.step = next(_steps)
        self._heard = functools.reduce(operator.or_, flags, self._heard or 0)

    def clear(self) -> None:
        self.flags, self._heard = 0, None

    def take_flags(self) -> int | None:
        """The flags that came with the steps since the last call. None if no step carried any."""
        heard, self._heard = self._heard, None
        return heard


class StepMessage:
    """A `partition.Message`: this worker's flags, and its line on the next batch if it has one."""

    def __init__(
        self, board: Bulletin, values: Sequence[Any], share_sizes: Any, following: NextBatch | None
    ) -> None:
        self._board, self._following = board, following
        self._values = list(map(weakref.ref, values))
        self.share_sizes = share_sizes
        self.length = 2 + SIZES + share_sizes.shape[1]

    def is_for(self, values: Sequence[Any]) -> bool:
        return [id(x()) for x in self._values] == list(map(id, values))

    def outgoing(self) -> Sequence[int]:
        line = None if self._following is None else self._following.line()
        return [self._board.flags, line is not None, *(line or [0] * (self.length - 2))]

    def receive(self, table: Any) -> None:
        self._board.hear(table[:, 0].tolist())
        if self._following is not None and table[:, 1].all():
            self._following.lines = table[:, 2:]


def bulletin_of(strategy: Any) -> Bulletin:
    return _bulletins.setdefault(strategy, Bulletin())
