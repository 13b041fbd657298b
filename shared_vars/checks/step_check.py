"""Runs one step on one device and on the replicas, and compares."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars import keras_steps, partition
from shared_vars.checks import captured_state
from shared_vars.reports import tables
from shared_vars.settings import settings_of


@dataclasses.dataclass(frozen=True)
class Difference:
    """One result or variable that differs.

    Attributes:
        name: The variable's path or name, or the result's place.
        error: The largest absolute difference. It is None if the two cannot be subtracted, or only
            one is finite.
        scale: What it is measured against: the largest magnitude of a result, or of the change that
            one device's step made to a variable.
    """

    name: str
    error: float | None
    scale: float | None


@dataclasses.dataclass(frozen=True, repr=False)
class StepReport(tables.Printable):
    """What `check_step` found. It is true if the two runs agree.

    Attributes:
        differences: What differs.
        compared: How many results and variables were compared.
    """

    differences: Sequence[Difference]
    compared: int

    def __bool__(self) -> bool:
        return not self.differences

    def as_dict(self) -> dict[str, Any]:
        return tables.as_json(self)

    def __str__(self) -> str:
        if not self.differences:
            return (
                f"The replicas agree with one device on all {self.compared} results and variables."
            )
        rows = [(x.name, _number(x.error), _number(x.scale)) for x in self.differences]
        heading = f"{len(rows)} of {self.compared} results and variables differ from one device's:"
        return f"{heading}\n{tables.table(('name', 'difference', 'against'), rows)}"


def check_step(step: Any, /, *args: Any, tolerance: float = 1e-3, **kwargs: Any) -> StepReport:
    """Runs a step on one device and on all replicas, from the same state, and compares the two.

    Every variable ends as it began. One device runs the step's Python eagerly, so a draw that has
    no `SeedGenerator` or stateless seed differs between the runs.

    >>> import shared_vars
    >>> strategy = shared_vars.MirroredStrategy(["CPU:0", "CPU:1"])
    >>> bool(check_step(strategy.partition(tf.math.reduce_std), tf.range(5.0)))
    True

    Args:
        step: A compiled Keras 3 model, for its `train_step`, or what `strategy.partition` returned.
        *args: A whole batch: a model's `x`, `y` and `sample_weight`, or the function's arguments.
        tolerance: The largest difference that is put down to rounding, as a share of a result's
            magnitude, or of the change that the step makes to a variable.
        **kwargs: Likewise.

    Raises:
        TypeError: `step` is neither of those.
        ValueError: The model's step is written for replicas, so one device cannot run it.
    """
    named: Sequence[Any] = ()
    if isinstance(step, partition.Partitioned):
        function = step
        concrete = function.concrete_function(*args, **kwargs)
    elif settings_of(getattr(step, "distribute_strategy", None)) and hasattr(step, "metrics"):
        args, kwargs = (_batch(*args, **kwargs),), {}
        function, concrete = keras_steps.traced_train_step(step, *args)
        optimizer = getattr(step.optimizer, "variables", ())
        named = [*step.variables, *optimizer, *(x for m in step.metrics for x in m.variables)]
    else:
        raise TypeError(
            "check_step takes a Keras model that was made under one of our strategies, or what "
            f"strategy.partition returned, not {type(step).__name__}."
        )

    state = captured_state.State(concrete, named)
    before = state.values()
    outcomes = []
    for run in (function.run_eagerly, function):
        try:
            results = run(*args, **kwargs)
            outcomes.append((dict(_leaves(results)), state.values()))
        finally:
            state.restore()
    (expected, expected_state), (got, got_state) = outcomes
    found = [_compare(name, got.get(name), x, None, tolerance) for name, x in expected.items()]
    for (name, start), (_, ours), (_, theirs) in zip(before, got_state, expected_state):
        found.append(_compare(name, ours, theirs, start, tolerance))
    return StepReport(list(dict.fromkeys(filter(None, found))), len(found))


def _batch(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """The batch as `fit` packs it."""
    return x if y is None else (x, y) if sample_weight is None else (x, y, sample_weight)


def _leaves(results: Any) -> Iterator[tuple[str, Any]]:
    paths = tf.__internal__.nest.yield_flat_paths(results, expand_composites=True)
    for path, leaf in zip(paths, tf.nest.flatten(results, expand_composites=True)):
        if leaf is not None:
            yield "result" + "".join(f"[{x!r}]" for x in path), np.asarray(leaf)


def _compare(name: str, got: Any, expected: Any, start: Any, tolerance: float) -> Difference | None:
    if got is None or got.shape != expected.shape:
        return Difference(name, None, None)
    if not tf.as_dtype(expected.dtype).is_floating:
        return None if np.array_equal(got, expected) else Difference(name, None, None)
    epsilon = 2.0 ** -{2: 7, 4: 23, 8: 52}.get(expected.dtype.itemsize, 2)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if (np.isfinite(got) != finite).any():
        return Difference(name, None, None)
    moved = expected if start is None or start.shape != expected.shape else expected - start
    error, scale, size = (
        np.abs(x[finite]).max(initial=0) for x in (got - expected, moved, expected)
    )
    # A gradient that should be zero comes out as noise, and so does the change that it makes.
    is_rounding = error <= tolerance * scale + 4 * epsilon * size + math.sqrt(epsilon) * 1e-3
    return None if is_rounding else Difference(name, float(error), float(scale))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
