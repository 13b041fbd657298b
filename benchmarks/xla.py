"""`fit` under XLA on two replicas, over one device with no strategy. Keras on JAX runs beside it.

Each device compiles for itself, so there are no more replicas than the machine has cores.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from benchmarks import fit, processes
from benchmarks.fit import Case
from benchmarks.harness import Row

_NORMALIZED = Case("8 normalized convolutions, 20 x 64", "normalized", "fit", 20, 64, 7, True)
CASES: Sequence[tuple[Case, Callable[[Case], float]]] = (
    (Case("Transformer, 20 x 64", "transformer", "fit", 20, 64, 7, True), fit.seconds),
    (Case("Perceptron, 8 x 8,192", "perceptron", "fit", 8, 8192, 5, True), fit.seconds),
    (_NORMALIZED, fit.seconds),
    (_NORMALIZED._replace(title="Their first epoch", rounds=3), fit.first_seconds),
)


def rows(cases: Sequence[tuple[Case, Callable[[Case], float]]] = CASES) -> Iterator[Row]:
    with fit.started([fit.ALONE, fit.OURS], replicas=2) as pools:
        for case, measure in cases:
            turns = {side: (pool, measure, case) for side, pool in pools.items()}
            yield from _compared(case.title, processes.take_turns(turns, case.rounds))


def _compared(title: str, seconds: Mapping[str, list[float]]) -> Iterator[Row]:
    for side in seconds:
        if side != fit.ALONE:
            yield Row(f"{title}: {side} / {fit.ALONE}", seconds[side], seconds[fit.ALONE])
