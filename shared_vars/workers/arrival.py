"""Waits for the whole cluster before TensorFlow does.

TensorFlow's own wait can last an hour, holds the interpreter lock and ignores Ctrl-C. So the other
workers first listen on their ports; the chief starts TensorFlow's server once it reaches them all;
and they start theirs once they reach the chief's. No data is sent.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Iterator, Sequence

import tensorflow as tf

from shared_vars.workers.loopback import is_loopback
from shared_vars.workers.roster import Roster, host_and_port

_POLL_SECONDS = 0.05
_CONNECT_SECONDS = 2.0
_CALLERS = 32


def wait_for_cluster(roster: Roster, timeout: float, own_port: int | None = None) -> None:
    """Returns when every worker is there, or raises an UnavailableError that says which are not.

    `own_port` is the port to listen on, if it is not the one by which others reach this worker.
    """
    deadline = time.monotonic() + timeout
    addresses = [host_and_port(address) for address in roster.addresses]
    if len(set(addresses)) < len(addresses):
        raise ValueError(f"Each worker needs an address of its own, not {list(roster.addresses)}.")
    others = [rank for rank in range(len(addresses)) if rank != roster.rank]
    awaited = [0] if roster.rank else others
    host, port = addresses[roster.rank]

    with _listen(host, own_port or port) as listener:
        if roster.rank == 0:
            listener.close()  # It has shown that the port is free.

        def absent(ranks: Sequence[int]) -> list[int]:
            reached = _reachable([addresses[rank] for rank in ranks])
            return [rank for rank in ranks if addresses[rank] not in reached]

        while missing := absent(awaited):
            if time.monotonic() > deadline:
                raise _absence(roster, absent(others) or missing, timeout)
            if roster.rank:
                _drop_callers(listener)
            time.sleep(_POLL_SECONDS)


def _absence(roster: Roster, missing: Sequence[int], timeout: float) -> Exception:
    listed = ", ".join(f"{roster.name(rank)} at {roster.addresses[rank]}" for rank in missing)
    text = f"{roster.name(roster.rank)} waited {timeout:g} s and could not reach {listed}."
    if 0 in missing and len(roster.tasks) > 2:
        text += f" Note that {roster.name(0)} answers only once it has reached all the others."
    advice = "Start every worker with the same 'cluster' in TF_CONFIG, or raise `timeout`."
    return tf.errors.UnavailableError(None, None, f"{text} {advice}")


@contextlib.contextmanager
def _listen(host: str, port: int) -> Iterator[socket.socket]:
    # Behind a proxy or NAT, the worker's public name is not an address that it can bind.
    interface = host if is_loopback(host) else ""
    both = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in interface else socket.AF_INET
    try:
        listener = socket.create_server((interface, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise OSError(
            error.errno,
            f"This worker cannot listen on port {port}: {error.strerror}. Is an earlier worker "
            "still running, or do two workers have the same 'task' in TF_CONFIG?",
        ) from None
    with listener:
        listener.setblocking(False)
        yield listener


def _reachable(addresses: Sequence[tuple[str, int]]) -> set[tuple[str, int]]:
    """Uses plain threads, since a thread pool takes no work once the main thread has ended."""
    reached: set[tuple[str, int]] = set()

    def call(first: int) -> None:
        reached.update(list(filter(_answers, addresses[first::_CALLERS])))

    count = min(len(addresses), _CALLERS)
    others = [threading.Thread(target=call, args=(i,), daemon=True) for i in range(1, count)]
    for thread in others:
        thread.start()
    call(0)
    for thread in others:
        thread.join()
    return reached


def _answers(address: tuple[str, int]) -> bool:
    try:
        with socket.create_connection(address, _CONNECT_SECONDS) as connection:
            # A connection to an unused local port can, by chance, reach itself.
            return connection.getsockname() != connection.getpeername()
    except OSError:
        return False


def _drop_callers(listener: socket.socket) -> None:
    """Keeps the queue of connections from filling up."""
    with contextlib.suppress(BlockingIOError, ConnectionError):
        while True:
            listener.accept()[0].close()
