"""The one timer that ends waits for other workers.

Its thread runs the action of each `deadline` that passes. A step has no deadline, so the thread
also looks now and then at which collectives this process waits in. A worker that has waited for a
while says so in the coordination service's store, and so the stuck workers are those that have not.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

import tensorflow as tf

from shared_vars._tf import waits
from shared_vars.workers import coordination
from shared_vars.workers.roster import Roster

DEFAULT_LIMIT = 1800.0

_LONGEST_PAUSE = 5.0
_RAISE_LIMIT = "If nothing is wrong, raise the strategy's `give_up_after`."
_logger = logging.getLogger("shared_vars")


@functools.cache
def watchdog_of(roster: Roster) -> Watchdog:
    """The process's one. Ask for it early, since its thread cannot start in an exit handler."""
    return Watchdog(roster)


class Watchdog:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._timeout = self._limit = math.inf
        self._changed = threading.Condition()
        self._deadlines: dict[Callable[[], None], float] = {}
        self._wakes_at = self._next_look = math.inf
        threading.Thread(target=self._watch, name="shared_vars watchdog", daemon=True).start()

    def set_times(self, timeout: float, limit: float) -> None:
        """From now on a wait logs a warning after `timeout` seconds, and fails after `limit`."""
        with self._changed:
            self._timeout, self._limit, self._next_look = timeout, limit, 0.0
            self._changed.notify()

    @contextlib.contextmanager
    def deadline(self, seconds: float, action: Callable[[], None]) -> Iterator[None]:
        """Calls `action` if the block lasts that long. The block does not end during the call."""
        with self._changed:
            self._deadlines[action] = time.monotonic() + seconds
            if self._deadlines[action] < self._wakes_at:
                self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._deadlines.pop(action, None)

    def _pause(self) -> None:
        """Sleeps until the next look at the collectives, and serves the deadlines meanwhile."""
        with self._changed:
            while True:
                now = time.monotonic()
                for action in [each for each, at in self._deadlines.items() if at <= now]:
                    del self._deadlines[action]
                    action()
                if self._next_look <= now:
                    self._next_look = now + min(self._timeout / 10, _LONGEST_PAUSE)
                    return
                self._wakes_at = min([self._next_look, *self._deadlines.values()])
                self._changed.wait(None if self._wakes_at == math.inf else self._wakes_at - now)

    def _watch(self) -> None:
        while True:
            # An error means that the cluster has failed, which ends every wait.
            with contextlib.suppress(tf.errors.OpError):
                self._pause()
                self._follow(waits.calls_in_progress())

    def _follow(self, calls: list[FrameType]) -> None:
        """Returns when the calls have ended."""
        start = time.monotonic()

        def last(seconds: float) -> bool:
            while calls and time.monotonic() - start < seconds:
                self._pause()
                calls[:] = [call for call in waits.calls_in_progress() if call in calls]
            return bool(calls)

        if not last(self._timeout / 4):
            return
        calls[:] = filter(waits.has_collective, calls)
        if not calls:
            return
        coordination.post(_key(self._roster.rank), "waiting")
        if last(self._timeout):
            advice = f"This becomes an error after {self._limit:g} s."
            _logger.warning("%s %s", self._describe(self._timeout), advice)
        if last(self._limit):
            coordination.abort(self._roster, f"{self._describe(self._limit)} {_RAISE_LIMIT}")
        coordination.remove(_key(self._roster.rank))

    def _describe(self, seconds: float) -> str:
        roster = self._roster
        ranks = range(len(roster.tasks))
        stuck = [roster.name(rank) for rank in ranks if coordination.read(_key(rank)) is None]
        waited = f"{roster.name(roster.rank)} has waited {seconds:g} s for"
        if stuck:
            return f"{waited} {', '.join(stuck)}, which may be stuck on input or in its own code."
        others = ", ".join(roster.name(rank) for rank in ranks if rank != roster.rank)
        return f"{waited} {others}. All are inside a step, and may not be in the same one."


def _key(rank: int) -> str:
    return f"waiting/{rank}"
