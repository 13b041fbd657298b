"""Keras's `fit`, `evaluate` and `predict` with plain AdamW, NumPy arrays and four replicas.

Each side lives in processes of its own, which take turns, so that none of them shares a heap, a
thread pool or a Keras backend with another.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

import shared_vars
from benchmarks import harness, processes

REPLICAS = 4
STOCK, OURS, ALONE, JAX = "TensorFlow's strategy", "ours", "one device", "Keras on JAX"


class Case(NamedTuple):
    """One call that is timed."""

    title: str
    model: str
    method: str
    batches: int
    batch_size: int
    rounds: int
    jit_compile: bool | str = "auto"


EPOCH = Case("Perceptron, an epoch of 100 x 64", "perceptron", "fit", 100, 64, 7)
PERCEPTRON = (
    EPOCH,
    Case("Perceptron, evaluate", "perceptron", "evaluate", 100, 64, 7),
    Case("Perceptron, predict", "perceptron", "predict", 100, 64, 7),
    Case("Perceptron, an epoch of 8 x 8,192", "perceptron", "fit", 8, 8192, 3),
)
ENCODER = Case("Encoder, an epoch of 3 x 8", "encoder", "fit", 3, 8, 5)


def rows() -> Iterator[harness.Row]:
    """Each ratio is the cost under TensorFlow's strategy over that of another side."""
    with started([STOCK, OURS, ALONE], REPLICAS) as pools:
        # The encoder goes first, so that each process's peak is the encoder's.
        for case in (ENCODER, *PERCEPTRON):
            turns = {side: (pool, seconds, case) for side, pool in pools.items()}
            yield from _compared(case.title, processes.take_turns(turns, case.rounds))
            if case is ENCODER:
                peaks = {
                    side: [processes.call(x, _peak_over_import)] * 2 for side, x in pools.items()
                }
                yield from _compared("Encoder, peak memory over the import (one run)", peaks, "MiB")


@contextlib.contextmanager
def started(sides: Sequence[str], replicas: int) -> Iterator[dict[str, processes.Side]]:
    """A process for each of the sides, and one for Keras on JAX if that is installed."""
    with contextlib.ExitStack() as stack:
        pools = {}
        for side in [*sides, *([JAX] if importlib.util.find_spec("jax") else [])]:
            with _backend("jax" if side == JAX else "tensorflow"):
                pools[side] = stack.enter_context(processes.started(1, _start, side, replicas))
        yield pools


def _compared(title: str, costs: dict[str, list[float]], unit: str = "s") -> Iterator[harness.Row]:
    for side in costs:
        if side != STOCK:
            yield harness.Row(f"{title}: {STOCK} / {side}", costs[STOCK], costs[side], unit)


@contextlib.contextmanager
def _backend(name: str) -> Iterator[None]:
    """Sets Keras's backend for new processes, in which importing TensorFlow may import Keras."""
    former = os.environ.get("KERAS_BACKEND", "tensorflow")
    os.environ["KERAS_BACKEND"] = name
    try:
        yield
    finally:
        os.environ["KERAS_BACKEND"] = former


# The rest runs in a side's process.

_side: dict[str, Any] = {}


def _start(side: str, replicas: int, addresses: list[str], index: int) -> None:
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={replicas}" * (side == JAX)
    if side == JAX:  # Its all-reduce blocks threads of a pool, and hangs if the pool is small.
        os.environ["PJRT_NPROC"] = str(max(os.cpu_count() or 1, 4 * replicas))
    import keras

    _side.update(imported=harness.peak_mib(), scope=contextlib.nullcontext)
    if side == JAX:
        devices = keras.distribution.list_devices("cpu")
        assert len(devices) == replicas
        keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
    elif side != ALONE:
        library = shared_vars if side == OURS else tf.distribute
        _side["scope"] = library.MirroredStrategy(shared_vars.split_cpu(replicas)).scope


def _peak_over_import() -> float:
    return harness.peak_mib() - _side["imported"]


def first_seconds(case: Case) -> float:
    """The first call on a new model, which traces and compiles."""
    _model.cache_clear()
    return seconds(case)


def seconds(case: Case) -> float:
    from benchmarks import models

    x, y = models.data_for(case.model, case.batches * case.batch_size)
    data = (x,) if case.method == "predict" else (x, y)
    method = getattr(_model(case.model, case.batch_size, case.jit_compile), case.method)
    return harness.seconds(lambda: method(*data, batch_size=case.batch_size, verbose=0))


@functools.lru_cache(maxsize=1)
def _model(name: str, batch_size: int, jit_compile: bool | str) -> Any:
    """There is one for each batch size, or Keras would trace one step for any size."""
    import keras

    from benchmarks import models

    with _side["scope"]():
        model = models.FOR_FIT[name]()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(), loss, jit_compile=jit_compile)
    return model
