"""Collectives for one iterator's batches, which may run on any thread while a step runs its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf.distributed_input import tensor_on
from shared_vars.workers.roster import Roster

# The key of the group of all workers, far above the keys that strategies use. The group of the
# chief and one other worker has this key plus that worker's rank.
_EVERYONE = 3 << 29
_LENGTHS = 256  # `_rounded` gives fewer lengths than this.
RELAYS = 2**31 // _LENGTHS


class Relay:
    """One worker's end. All workers must make their calls in the same order.

    Args:
        roster: The workers.
        number: The same on all of them. No other relay that is in use may have it, modulo `RELAYS`.
    """

    def __init__(self, roster: Roster, number: int) -> None:
        self._roster, self._first_key = roster, number % RELAYS * _LENGTHS
        self.device = "/job:{}/replica:0/task:{}/device:CPU:0".format(*roster.tasks[roster.rank])

    def gather(self, numbers: Sequence[int]) -> Any:
        """A table with a line for each worker. All must pass equally many numbers."""
        length, key = _rounded(1 + len(numbers))
        line = np.zeros([1, length], np.int64)
        line[0, : 1 + len(numbers)] = self._roster.rank, *numbers
        with tf.device(self.device):
            group = self._group(len(self._roster.tasks), _EVERYONE, key)
            table = tf.raw_ops.CollectiveGatherV2(
                input=tf.constant(line), ordering_token=[], **group
            ).numpy()
        return table[np.argsort(table[:, 0]), 1 : 1 + len(numbers)]

    def send(self, rank: int, pieces: Sequence[Any]) -> None:
        """On the chief, sends arrays of bytes to one worker, joined."""
        length, key = _rounded(sum(map(len, pieces)) // 8 + 1)
        padding = np.zeros(8 * length - sum(map(len, pieces)), np.uint8)
        words = tensor_on(self.device, np.concatenate([*pieces, padding]).view(np.int64))
        with tf.device(self.device):
            group = self._group(2, _EVERYONE + rank, key)
            tf.raw_ops.CollectiveBcastSendV2(input=words, **group)

    def receive(self, sizes: Sequence[int]) -> list[Any]:
        """The pieces that the chief sends to this worker, as arrays of so many bytes."""
        length, key = _rounded(sum(sizes) // 8 + 1)
        with tf.device(self.device):
            group = self._group(2, _EVERYONE + self._roster.rank, key)
            words = tf.raw_ops.CollectiveBcastRecvV2(shape=[length], T=tf.int64, **group)
        return np.split(np.asarray(words).view(np.uint8), np.cumsum(sizes))[:-1]

    def _group(self, size: int, group_key: int, key: int) -> dict[str, int]:
        return {"group_size": size, "group_key": group_key, "instance_key": self._first_key + key}


def _rounded(length: int) -> tuple[int, int]:
    """A length up to an eighth greater, and a number for it.

    TensorFlow ties a collective's key to one shape for ever, so there must be few shapes.
    """
    shift = max(length.bit_length() - 4, 0)
    steps = -(-length >> shift)
    return steps << shift, 8 * shift + steps
