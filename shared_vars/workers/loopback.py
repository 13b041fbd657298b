"""Closes a cluster that lies on one machine to all other machines.

TensorFlow's server has no authentication, and listens on every interface whatever its address is.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from typing import Any

_OPEN_FILES = "/proc/self/fd"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def confine(server: Any) -> None:
    """Binds a running server, given as its `ServerDef`, to the interface if all tasks are there."""
    jobs = {job.name: job.tasks for job in server.cluster.job}
    addresses = [address for tasks in jobs.values() for address in tasks.values()]
    if not all(is_loopback(address.rpartition(":")[0].strip("[]")) for address in addresses):
        return
    port = server.port or int(jobs[server.job_name][server.task_index].rpartition(":")[2])
    if sys.platform == "linux":
        with contextlib.suppress(PermissionError):
            for listener in _listeners(port):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            return
    warnings.warn(
        f"Other machines can reach TensorFlow's server on port {port}, which has no "
        "authentication. Keeping it to the loopback interface needs Linux 5.7 or later.",
        RuntimeWarning,
        stacklevel=3,
    )


def _listeners(port: int) -> Iterator[socket.socket]:
    for descriptor in os.listdir(_OPEN_FILES):
        try:
            borrowed = socket.socket(fileno=int(descriptor))
        except OSError:  # It is no socket, or has been closed since.
            continue
        try:
            if _listens_on(borrowed, port):
                yield borrowed
        finally:
            borrowed.detach()


def _listens_on(candidate: socket.socket, port: int) -> bool:
    try:
        return (
            candidate.family in (socket.AF_INET, socket.AF_INET6)
            and bool(candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
            and candidate.getsockname()[1] == port
        )
    except OSError:  # Another thread has closed it.
        return False
