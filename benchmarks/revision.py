"""Keras's `fit` on four replicas, under this checkout and under an earlier revision of the package.

On emulated GPUs it compares the fullest one's peak memory instead:

EMULATED_GPUS=4 python -m tests.emulated_gpu -m benchmarks.revision
"""

from __future__ import annotations

import contextlib
import functools
import io
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness, models, processes
from benchmarks.harness import Row

REVISION = "6e8cf9a"  # The last one that ran a step's Python on each replica's rows.
REPLICAS = 4
OWN, WHOLE = "Convolutions, a replica's own moments", "Convolutions, the whole batch's moments"
# Name: the model, the rows of a batch, the rows at which activations dominate, and options.
CASES: dict[str, tuple[Callable[[], Any], int, int, dict[str, Any]]] = {
    "Perceptron": (models.perceptron, 64, 16384, {}),
    OWN: (models.convolutional, 64, 1024, {"sync_batch_norm": False}),
    WHOLE: (models.convolutional, 64, 1024, {"sync_batch_norm": True}),
    "LSTM": (models.recurrent, 64, 1024, {}),
    "Transformer with dropout": (lambda: models.transformer(4, dropout=0.1), 32, 1024, {}),
}
_steps: dict[str, Callable[[], object]] = {}


def rows() -> Iterator[Row]:
    yield from _fresh_rows("start-up", _start_up, 3)
    with _sides() as sides:
        for case in CASES:
            for side in sides.values():
                processes.call(side, _start_up, case)
        yield from _steady_rows(sides)


def _fresh_rows(
    title: str, measure: Callable[[str], float], rounds: int, unit: str = "s"
) -> Iterator[Row]:
    """Each round has new processes, in which the sides take turns at each case."""
    found: dict[tuple[str, str], list[float]] = {}
    for turn in range(harness.scaled(rounds)):
        with _sides() as sides:
            for case in CASES:
                for name in list(sides)[:: -1 if turn % 2 else 1]:
                    value = processes.call(sides[name], measure, case)
                    found.setdefault((case, name), []).append(value)
    for case in CASES:
        yield Row(f"{case}, {title}: now / before", found[case, "now"], found[case, "before"], unit)


def _steady_rows(sides: dict[str, processes.Side]) -> Iterator[Row]:
    for case in CASES:
        turns = {name: (side, _steady, case) for name, side in sides.items()}
        if case == WHOLE:
            turns["own"] = sides["now"], _steady, OWN
        times = processes.take_turns(turns, 41)
        yield Row(f"{case}, a step: now / before", times["now"], times["before"])
        if case == WHOLE:
            yield Row("Convolutions, a step: whole moments / own", times["now"], times["own"])


@contextlib.contextmanager
def _sides() -> Iterator[dict[str, processes.Side]]:
    root = Path(__file__).parent.parent
    archive = subprocess.check_output(["git", "archive", REVISION, "shared_vars"], cwd=root)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder)
        now = stack.enter_context(processes.started(1, _start, str(root)))
        sys.path.insert(0, folder)  # A new process takes this one's path.
        try:
            before = stack.enter_context(processes.started(1, _start, folder))
        finally:
            sys.path.remove(folder)
        yield {"now": now, "before": before}


def _start(folder: str, addresses: list[str], index: int) -> None:
    assert Path(shared_vars.__file__).is_relative_to(folder)
    if not tf.config.list_physical_devices("GPU"):
        shared_vars.split_cpu(REPLICAS)


def _start_up(case: str, size: int | None = None) -> float:
    build, usual_size, _, options = CASES[case]
    size, start = size or usual_size, time.perf_counter()
    strategy = shared_vars.MirroredStrategy(**options)
    with strategy.scope():
        model = build()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(), loss, metrics=["accuracy"])
    random = np.random.default_rng(0)
    batch = random.random((size, *model.input_shape[1:]), "float32"), random.integers(10, size=size)
    model.fit(*batch, batch_size=size, verbose=0)
    seconds = time.perf_counter() - start
    endless = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(batch).repeat())
    _steps[case] = functools.partial(model.train_function, iter(endless))
    return seconds


def _steady(case: str) -> float:
    return harness.seconds(_steps[case], 5)


def _peak_mib(case: str) -> float:
    """What the fullest GPU needs, beyond what earlier cases have left on it."""
    gpus = [device.name for device in tf.config.list_logical_devices("GPU")]
    left = [tf.config.experimental.get_memory_info(gpu)["current"] for gpu in gpus]
    for gpu in gpus:
        tf.config.experimental.reset_memory_stats(gpu)
    _start_up(case, CASES[case][2])
    harness.seconds(_steps.pop(case), 2)
    peaks = [tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in gpus]
    return max(peak - before for peak, before in zip(peaks, left)) / 2**20


if __name__ == "__main__":
    for row in _fresh_rows("peak memory", _peak_mib, 7, "MiB"):
        print(row)
