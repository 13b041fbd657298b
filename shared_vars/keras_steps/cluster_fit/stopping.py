"""Stops all workers after the same step, when one sets `stop_training` or gets SIGTERM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from shared_vars.workers import coordination, sigterm
from shared_vars.workers.bulletin import Bulletin
from shared_vars.workers.peers import Peers

_STRAGGLER_MS, _DECISION_MS = 2_000, 600_000


class Flags(NamedTuple):
    """What a worker asks of all: to end `fit`, or to back up and exit."""

    stop: bool
    terminate: bool


def _agree(peers: Peers, mine: Flags, doing: str) -> Flags:
    """Each flag that any worker has raised."""
    everyone = peers.exchange("flags", mine, doing, patient=True)
    return Flags(*map(any, zip(*everyone)))


def _all_stop_now(peers: Peers, step: int) -> bool:
    """For a worker that wants to stop after this step: whether all the others want that too.

    Those that do not have gone on to the next step, and cannot be asked. The first to write the
    decision makes it, so that a slow worker cannot come to another one.
    """
    coordination.post(f"stop/{step}/{peers.roster.rank}", "yes")
    ranks = range(len(peers.roster.tasks))
    is_unanimous = all(coordination.read(f"stop/{step}/{x}", _STRAGGLER_MS) for x in ranks)
    coordination.post(f"stop/{step}/decision", "now" if is_unanimous else "later")
    return coordination.read(f"stop/{step}/decision", _DECISION_MS) == "now"


class Stopping(keras.callbacks.Callback):
    """Listed last. A worker's flag stays raised, and has no effect, until all have heard of it.

    Flags travel with the next step's gradients. So a stop that only some workers ask for at the end
    of a step comes one step later.

    Args:
        peers: The workers.
        bulletin: What they send with each step.
        back_up: Is told what the workers have agreed on, after each step and epoch.
    """

    def __init__(self, peers: Peers, bulletin: Bulletin, back_up: Callable[[Flags], None]) -> None:
        super().__init__()
        self._peers, self._back_up = peers, back_up
        self._stop = self._terminate = False
        self._bulletin = bulletin
        bulletin.clear()

    def terminate(self) -> None:
        """Asks all workers to back up and exit."""
        self._terminate = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        heard, mine = self._bulletin.take_flags(), self._own_flags()
        if heard is None:  # A step that is written for replicas carries no message.
            agreed = _agree(self._peers, mine, "ending a step of fit")
        else:
            is_new = mine.stop and not heard and not self._bulletin.flags
            stops = bool(heard & 1) or (is_new and _all_stop_now(self._peers, self._bulletin.step))
            agreed = Flags(stops, bool(heard & 2))
        self._obey(agreed)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._obey(_agree(self._peers, self._own_flags(), "ending an epoch of fit"))

    def _own_flags(self) -> Flags:
        self._stop |= bool(self.model.stop_training)
        return Flags(self._stop, self._terminate)

    def _obey(self, agreed: Flags) -> None:
        self._back_up(agreed)
        if agreed.terminate:
            self._peers.exchange("backed up", None, "backing up after SIGTERM", patient=True)
            raise SystemExit(sigterm.EXIT_CODE)
        # A timer or a signal's handler may have asked for a stop during the exchange.
        self._stop = not agreed.stop and self._own_flags().stop
        self.model.stop_training = agreed.stop
        self._bulletin.clear()
        self._bulletin.flags = self._stop + 2 * self._terminate
