"""Long-lived processes that take turns, so that the sides of a ratio share only the machine."""

from __future__ import annotations

import contextlib
import multiprocessing
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from benchmarks import harness

Side = Sequence[ProcessPoolExecutor]  # One process for each of its workers.


@contextlib.contextmanager
def started(count: int, start: Callable[..., None], *args: Any) -> Iterator[Side]:
    """Processes that begin with `start(*args, addresses, index)`. Each has an address."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
    context = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, context, start, (*args, addresses, at)) for at in range(count)]
    try:
        call(pools, int)  # The first task starts the process.
        yield pools
    finally:
        # A worker waits for its peers as it exits, so all of them must be told at once.
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(ProcessPoolExecutor.shutdown, pools))


def call(side: Side, fn: Callable[..., float], *args: Any) -> float:
    """Calls `fn` on all of a side's workers at once, and returns the largest result."""
    futures = [worker.submit(fn, *args) for worker in side]
    return max(future.result() for future in futures)


def take_turns(turns: Mapping[str, tuple[Side, Any, Any]], rounds: int) -> dict[str, list[float]]:
    """For each (side, function, argument), its results after one call to warm up.

    The order rotates from round to round.
    """
    names = list(turns)
    for name in names:
        call(*turns[name])
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(harness.scaled(rounds)):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(call(*turns[name]))
    return samples
