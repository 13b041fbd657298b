"""Gives every worker the chief's version of each item in a series, through the cluster's store.

For each item the other workers post a digest of their own version. The chief answers with its
digest, and with the item itself if any of them needs it. The store holds one item at a time.
"""

from __future__ import annotations

import base64
import contextlib
import json
import time
from collections.abc import Sequence

import tensorflow as tf

from shared_vars.workers import coordination, watchdog
from shared_vars.workers.roster import Roster

_CLOSED = "closed"
_PIECE_BYTES = 2**20  # Well under gRPC's usual limit of 4 MiB for a message, also as base64.
_PIECE_MS = 60_000
_LONGEST_PAUSE = 0.25


class Relay:
    """One worker's end of one series. An item is a list of byte strings.

    No method waits for long, so that a caller that has lost interest can stop and `close`.

    Args:
        roster: The workers.
        name: The same on all of them, and used for no other series.

    Attributes:
        item: The chief's version, once `poll` has returned True.
        differed: Whether this worker's version was another one.
    """

    def __init__(self, roster: Roster, name: str) -> None:
        self._roster, self._folder = roster, f"relay/{name}"
        self.item: Sequence[bytes] = ()
        self.differed = False
        self._number = -1
        self._posted = 0
        self._awaited = range(1) if roster.rank else range(1, len(roster.tasks))
        self._heard: list[str] = []

    def offer(self, item: Sequence[bytes], digest: str) -> None:
        """Starts on the next item, with this worker's version of it."""
        self.item, self._digest, self._heard = item, digest, []
        self._number += 1
        self._wait = watchdog.InputWait(self._roster)
        if self._roster.rank:
            self._post(digest)

    def poll(self) -> bool:
        """Whether the workers have settled on the item.

        Raises:
            tf.errors.OpError: A worker has closed its end, has failed, or is stuck.
        """
        for rank in self._awaited[len(self._heard) :]:
            # A read may block other Python threads, so most of the wait is spent asleep.
            pause = min(self._wait.seconds() / 10, _LONGEST_PAUSE)
            message = coordination.read(f"{self._key(self._number)}/{rank}", 5 + int(500 * pause))
            if message is None:
                self._wait.check(rank)
                time.sleep(pause + 0.001)
                return False
            if message == _CLOSED:
                self._post(_CLOSED)
                text = (
                    f"{self._roster.name(rank)} has stopped reading this dataset. Every worker "
                    "must read the same number of batches from each iterator."
                )
                raise tf.errors.UnavailableError(None, None, text)
            self._heard.append(message)
        if self._roster.rank:
            self._take_answer()
        else:
            self._answer()
        return True

    def close(self) -> None:
        """Ends the others' waits. The last worker to close removes what is left in the store."""
        with contextlib.suppress(tf.errors.OpError):  # The store of a failed cluster is gone.
            self._post(_CLOSED)
            places = range(len(self._roster.tasks) - 1)
            if not any(coordination.post(f"{self._folder}/closed/{at}", "yes") for at in places):
                coordination.remove(self._folder)

    def _answer(self) -> None:
        coordination.remove(self._key(self._number - 1))  # All have gone on from that one.
        sizes = []
        if set(self._heard) != {self._digest}:
            sizes = [len(part) for part in self.item]
            for at, part in enumerate(self.item):
                for start in range(0, len(part), _PIECE_BYTES):
                    piece = base64.b64encode(part[start : start + _PIECE_BYTES]).decode()
                    coordination.post(self._piece_key(at, start), piece)
        self._post(json.dumps([self._digest, sizes]))

    def _take_answer(self) -> None:
        digest, sizes = json.loads(self._heard[0])
        self.differed = digest != self._digest
        if self.differed:
            self.item = [
                b"".join(self._piece(at, start) for start in range(0, size, _PIECE_BYTES))
                for at, size in enumerate(sizes)
            ]

    def _piece(self, at: int, start: int) -> bytes:
        text = coordination.read(self._piece_key(at, start), _PIECE_MS)
        if text is None:
            raise tf.errors.UnavailableError(None, None, "The chief has stopped answering.")
        return base64.b64decode(text)

    def _post(self, message: str) -> None:
        coordination.post(f"{self._key(self._posted)}/{self._roster.rank}", message)
        self._posted += 1

    def _key(self, number: int) -> str:
        return f"{self._folder}/{number}"

    def _piece_key(self, at: int, start: int) -> str:
        return f"{self._key(self._number)}/pieces/{at}/{start}"
