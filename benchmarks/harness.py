"""Interleaved timing, fresh-process measurements and the rows they are printed as."""

from __future__ import annotations

import dataclasses
import importlib
import multiprocessing
import os
import platform
import resource
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import shared_vars

T = TypeVar("T")

_ROUNDS = "SHARED_VARS_BENCHMARK_ROUNDS"  # In the environment, so that fresh processes see it.
_FEWEST_ROUNDS = 2  # Quartiles need two samples.


@dataclasses.dataclass(frozen=True)
class Row:
    """One figure: the median and quartiles of the ratios of paired measurements."""

    case: str
    numerators: Sequence[float]
    denominators: Sequence[float]
    unit: str = "s"

    def __str__(self) -> str:
        ratios = [a / b for a, b in zip(self.numerators, self.denominators)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        scale, unit = (1000, "ms") if self.unit == "s" else (1, self.unit)
        top, bottom = (scale * statistics.median(s) for s in (self.numerators, self.denominators))
        return (
            f"| {self.case} | {middle:.2f}x | {low:.2f}-{high:.2f} "
            f"| {top:.5g} / {bottom:.5g} {unit} |"
        )


def configure(onednn: str, share_of_rounds: float) -> None:
    """Sets oneDNN "on" or "off", and the share of their usual rounds, for fresh processes."""
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1" if onednn == "on" else "0"
    os.environ[_ROUNDS] = str(share_of_rounds)


def scaled(rounds: int) -> int:
    """A usual number of rounds, scaled by --rounds. `interleave` and `alternate` call this."""
    return max(_FEWEST_ROUNDS, round(rounds * float(os.environ.get(_ROUNDS, 1))))


def processor() -> str:
    """The processor's model name on Linux, and elsewhere its architecture."""
    try:
        with open("/proc/cpuinfo") as info:
            names = [line.partition(":")[2] for line in info if line.startswith("model name")]
    except FileNotFoundError:
        names = []
    return names[0].strip() if names else platform.machine()


def run_suite(name: str) -> None:
    """Prints the rows of one module of this package.

    The suite runs with as many logical CPUs as its `LOGICAL_CPUS` says, or else with four. A fresh
    process that it starts has one, until it calls `shared_vars.split_cpu`.
    """
    suite = importlib.import_module(f"benchmarks.{name}")
    shared_vars.split_cpu(getattr(suite, "LOGICAL_CPUS", 4))
    onednn = "on" if os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1" else "off"
    print(f"\n## {name}, oneDNN {onednn}\n")
    print("| Case | Ratio | Quartiles | Medians |\n|---|---|---|---|", flush=True)
    for row in suite.rows():
        print(row, flush=True)


def interleave(
    calls: Mapping[str, Callable[[], object]], rounds: int = 31, slot: float = 0.05
) -> dict[str, list[float]]:
    """Seconds per call, one sample a round. Each round runs every call for about `slot` seconds.

    The order rotates, so drift in the machine's speed falls on all sides alike.
    """
    names = list(calls)
    for call in calls.values():
        for _ in range(3):
            call()
    repeats = max(1, round(slot / seconds(calls[names[0]], 3)))
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(scaled(rounds)):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(seconds(calls[name], repeats))
    return samples


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """Mean wall time of `call`."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def in_fresh_process(fn: Callable[..., T], *args: Any) -> T:
    """Calls a module-level function in a new interpreter, where no cache is warm."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def alternate(
    measure: Callable[[str], float], sides: Collection[str], rounds: int = 5
) -> dict[str, list[float]]:
    """`measure(side)` for each side in turn, each time in a fresh process."""
    samples: dict[str, list[float]] = {side: [] for side in sides}
    for turn in range(scaled(rounds)):
        for side in list(sides)[:: -1 if turn % 2 else 1]:
            samples[side].append(in_fresh_process(measure, side))
    return samples


def peak_mib() -> float:
    """This process's peak resident memory."""
    try:
        # ru_maxrss would start from the parent's peak; VmHWM starts afresh.
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**10
    except FileNotFoundError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # macOS counts bytes.
