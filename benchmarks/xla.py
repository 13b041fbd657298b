"""What `model.compile(jit_compile=True)` gives and costs under our strategy, on four replicas."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import harness, start_up
from benchmarks.harness import Row


def _start_up(side: str) -> float:
    return start_up.start_up("ours transformer 4", xla=side == "with")


def rows() -> Iterator[Row]:
    for name in ("perceptron", "transformer"):
        steps = {str(xla): start_up.steady_step(name, xla=xla) for xla in (False, True)}
        plain, compiled = harness.interleave(steps, rounds=101).values()
        yield Row(f"Steady step of the {name}: without XLA / with it", plain, compiled)
    seconds = harness.alternate(_start_up, ("with", "without"), rounds=2)
    yield Row("Transformer, start-up: with XLA / without it", seconds["with"], seconds["without"])
