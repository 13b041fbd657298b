"""SIGTERM ends a worker as it does any process, except that `fit` may first make a backup."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

EXIT_CODE = 128 + signal.SIGTERM

# Unlike the `signal` module, these see handlers that are not Python's, and work in any thread.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_programs_handlers: list[Any] = []  # Those that `held_back` has replaced, outermost first.
_forking = threading.local()


@contextlib.contextmanager
def handler_kept() -> Iterator[None]:
    """TensorFlow's server replaces the handler, as it starts, with one that only logs a line."""
    handler = _get_handler(signal.SIGTERM)
    try:
        yield
    finally:
        _set_handler(signal.SIGTERM, handler)


@contextlib.contextmanager
def held_back(notify: Callable[[], None]) -> Iterator[None]:
    """In the block, SIGTERM only calls `notify`. The program's handler and the exit follow it.

    Only the main thread can hold a signal back. In any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = False

    def receive(*_: Any) -> None:
        nonlocal received
        received = True
        notify()

    _watch_forks()
    former = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    _programs_handlers.append(former)
    signal.signal(signal.SIGTERM, receive)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, former)
        del _programs_handlers[-1:]
        if received and callable(former):
            signal.raise_signal(signal.SIGTERM)
    if received:
        raise SystemExit(EXIT_CODE)


@functools.cache
def _watch_forks() -> None:
    """A forked child gets the program's handler back, before any signal can reach it."""

    def block() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def in_child() -> None:
        if _programs_handlers:
            signal.signal(signal.SIGTERM, _programs_handlers[0])
            _programs_handlers.clear()
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)
