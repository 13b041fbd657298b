"""A timer that can be set many times, and while the interpreter shuts down."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class Alarm:
    """Owns one thread, since no new one can start in an exit handler."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._setting: tuple[float, Callable[[], None]] | None = None
        threading.Thread(target=self._watch, name="shared_vars alarm", daemon=True).start()

    @contextlib.contextmanager
    def after(self, seconds: float, action: Callable[[], None]) -> Iterator[None]:
        """Calls `action` if the block lasts that long. The block does not end during the call."""
        self._set((seconds, action))
        try:
            yield
        finally:
            self._set(None)

    def _set(self, setting: tuple[float, Callable[[], None]] | None) -> None:
        with self._changed:
            self._setting = setting
            self._changed.notify()

    def _watch(self) -> None:
        with self._changed:
            while True:
                setting = self._setting
                if setting is None:
                    self._changed.wait()
                elif not self._changed.wait(setting[0]) and self._setting is setting:
                    self._setting = None
                    setting[1]()
