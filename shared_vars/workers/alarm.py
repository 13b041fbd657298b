"""A timer that is cheap to set, and can be set while the interpreter shuts down."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator


class Alarm:
    """Owns one thread, since no new one can start in an exit handler."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._deadline = self._wakes_at = math.inf
        self._action: Callable[[], None] = lambda: None
        threading.Thread(target=self._watch, name="shared_vars alarm", daemon=True).start()

    @contextlib.contextmanager
    def after(self, seconds: float, action: Callable[[], None]) -> Iterator[None]:
        """Calls `action` if the block lasts that long. The block does not end during the call."""
        with self._changed:
            self._deadline, self._action = time.monotonic() + seconds, action
            if self._deadline < self._wakes_at:
                self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._deadline = math.inf

    def _watch(self) -> None:
        with self._changed:
            while True:
                self._wakes_at = self._deadline
                left = self._deadline - time.monotonic()
                if left > 0:
                    self._changed.wait(None if left == math.inf else left)
                else:
                    self._deadline = math.inf
                    self._action()
