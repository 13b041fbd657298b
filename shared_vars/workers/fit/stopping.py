"""Stops all workers after the same step, when one sets `stop_training` or gets SIGTERM."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from shared_vars.workers.peers import Peers

_TERMINATED = 128 + signal.SIGTERM


class Flags(NamedTuple):
    """What a worker asks of all: to end `fit`, or to back up and exit."""

    stop: bool
    terminate: bool


def agree(peers: Peers, mine: Flags, doing: str) -> Flags:
    """Each flag that any worker has raised."""
    everyone = peers.exchange("flags", mine, doing, patient=True)
    return Flags(*map(any, zip(*everyone)))


def agree_after_step(peers: Peers, mine: Flags) -> Flags:
    """As `agree`. The answer may be that to an earlier step's flags, if it is so on all workers."""
    return agree(peers, mine, "ending a step of fit")


class Stopping(keras.callbacks.Callback):
    """Listed last. A worker's flag stays raised, and has no effect, until all have heard of it.

    Args:
        peers: The workers.
        back_up: Saves what a restart needs.
    """

    def __init__(self, peers: Peers, back_up: Callable[[], None]) -> None:
        super().__init__()
        self._peers, self._back_up = peers, back_up
        self._stop = self._terminate = False

    @contextlib.contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        """Holds the signal back until the block ends. Only the main thread can do that."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        former = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminate", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if former is None else former)
            if self._terminate and callable(former):
                signal.raise_signal(signal.SIGTERM)
        if self._terminate:  # It came after the last epoch, when there was nothing to back up.
            raise SystemExit(_TERMINATED)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._obey(agree_after_step(self._peers, self._own_flags()))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._obey(agree(self._peers, self._own_flags(), "ending an epoch of fit"))

    def _own_flags(self) -> Flags:
        self._stop |= bool(self.model.stop_training)
        return Flags(self._stop, self._terminate)

    def _obey(self, agreed: Flags) -> None:
        if agreed.terminate:
            self._back_up()
            self._peers.exchange("backed up", None, "backing up after SIGTERM", patient=True)
            raise SystemExit(_TERMINATED)
        # A timer or a signal's handler may have asked for a stop during the exchange.
        self._stop = not agreed.stop and self._own_flags().stop
        self.model.stop_training = agreed.stop
