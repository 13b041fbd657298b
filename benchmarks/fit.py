"""Keras's `fit`, `evaluate` and `predict` with plain AdamW, NumPy arrays and four replicas.

Each side lives in processes of its own, which take turns, so that none of them shares a heap, a
thread pool or a Keras backend with another.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import multiprocessing
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness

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


EPOCH = Case("Perceptron, an epoch of 100 x 64", "perceptron", "fit", 100, 64, 7)
PERCEPTRON = (
    EPOCH,
    Case("Perceptron, evaluate", "perceptron", "evaluate", 100, 64, 7),
    Case("Perceptron, predict", "perceptron", "predict", 100, 64, 7),
    Case("Perceptron, an epoch of 8 x 8,192", "perceptron", "fit", 8, 8192, 3),
)
ENCODER = Case("Encoder, an epoch of 3 x 8", "encoder", "fit", 3, 8, 5)
TWO_WORKERS = Case("Two workers, perceptron, an epoch of 50 x 64", "perceptron", "fit", 50, 64, 5)


def rows() -> Iterator[harness.Row]:
    """Each ratio is the cost under TensorFlow's strategy over that of another side."""
    sides = [STOCK, OURS, ALONE, *([JAX] if importlib.util.find_spec("jax") else [])]
    with _processes(sides) as processes:
        # The encoder goes first, so that each process's peak is the encoder's.
        yield from _compared(ENCODER.title, _take_turns(processes, ENCODER))
        peaks = {side: [_call(each, _peak_over_import)] * 2 for side, each in processes.items()}
        yield from _compared("Encoder, peak memory over the import (one run)", peaks, "MiB")
        for case in PERCEPTRON:
            yield from _compared(case.title, _take_turns(processes, case))
    with _processes([STOCK, OURS], workers=2) as processes:
        yield from _compared(TWO_WORKERS.title, _take_turns(processes, TWO_WORKERS))


def _compared(title: str, costs: dict[str, list[float]], unit: str = "s") -> Iterator[harness.Row]:
    for side in costs:
        if side != STOCK:
            yield harness.Row(f"{title}: {STOCK} / {side}", costs[STOCK], costs[side], unit)


def _take_turns(processes: dict[str, list[Any]], case: Case) -> dict[str, list[float]]:
    """Seconds for each call, after one to warm up. The order rotates from round to round."""
    sides = list(processes)
    for warming in [pool.submit(_seconds, case) for side in sides for pool in processes[side]]:
        warming.result()
    samples: dict[str, list[float]] = {side: [] for side in sides}
    for turn in range(harness.scaled(case.rounds)):
        first = turn % len(sides)
        for side in sides[first:] + sides[:first]:
            samples[side].append(_call(processes[side], _seconds, case))
    return samples


def _call(workers: list[Any], fn: Callable[..., float], *args: Any) -> float:
    """Calls `fn` on all of a side's workers at once, and returns the largest result."""
    futures = [worker.submit(fn, *args) for worker in workers]
    return max(future.result() for future in futures)


@contextlib.contextmanager
def _processes(sides: list[str], workers: int = 1) -> Iterator[dict[str, list[Any]]]:
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(len(sides) * workers)]
        addresses = [f"127.0.0.1:{stack.enter_context(each).getsockname()[1]}" for each in servers]
    with contextlib.ExitStack() as stack:
        processes: dict[str, list[Any]] = {side: [] for side in sides}
        for number, side in enumerate(sides):
            cluster = addresses[number * workers :][:workers]
            for index in range(workers):
                with _backend("jax" if side == JAX else "tensorflow"):
                    context = multiprocessing.get_context("spawn")
                    pool = ProcessPoolExecutor(1, context, _start, (side, cluster, index))
                    stack.enter_context(pool).submit(int)  # The first task starts the process.
                processes[side].append(pool)
        try:
            yield processes
        finally:
            # A worker waits for its peers as it exits, so all of them must be told at once.
            pools = [pool for side in sides for pool in processes[side]]
            with ThreadPoolExecutor(len(pools)) as threads:
                list(threads.map(ProcessPoolExecutor.shutdown, pools))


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


class _StockWorkers(tf.distribute.MultiWorkerMirroredStrategy):
    """TensorFlow's strategy, with the least that lets Keras 3's `fit` run on it at all.

    Keras reduces a whole nested batch at once, and its scalar logs along an axis.
    """

    def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        stock = super().reduce
        return tf.nest.map_structure(lambda leaf: stock(reduce_op, leaf, None), value)


def _start(side: str, cluster: list[str], index: int) -> None:
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={REPLICAS}" * (side == JAX)
    import keras

    _side.update(imported=harness.peak_mib(), scope=contextlib.nullcontext)
    if side == JAX:
        devices = keras.distribution.list_devices("cpu")
        assert len(devices) == REPLICAS
        keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
    elif side != ALONE:
        if len(cluster) == 1:
            library = shared_vars if side == OURS else tf.distribute
            _side["scope"] = library.MirroredStrategy(shared_vars.split_cpu(REPLICAS)).scope
        else:
            task = {"type": "worker", "index": index}
            os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": cluster}, "task": task})
            strategy = shared_vars.MultiWorkerMirroredStrategy if side == OURS else _StockWorkers
            _side["scope"] = strategy().scope


def _peak_over_import() -> float:
    return harness.peak_mib() - _side["imported"]


def _seconds(case: Case) -> float:
    x, y = _data(case.model, case.batches * case.batch_size)
    data = (x,) if case.method == "predict" else (x, y)
    method = getattr(_model(case.model, case.batch_size), case.method)
    return harness.seconds(lambda: method(*data, batch_size=case.batch_size, verbose=0))


@functools.lru_cache(maxsize=1)
def _model(name: str, batch_size: int) -> Any:
    """There is one for each batch size, or Keras would trace one step for any size."""
    import keras

    from benchmarks import models

    with _side["scope"]():
        model = getattr(models, name)()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(), loss)
    return model


@functools.lru_cache(maxsize=1)
def _data(model: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    if model == "encoder":
        x, classes = random.integers(30522, size=(rows, 16), dtype="int32"), 2
    else:
        x, classes = random.random((rows, 784), "float32"), 10
    return x, random.integers(classes, size=rows)
