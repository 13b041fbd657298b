"""Packed updates beside the plain optimizer. Each ratio is plain over packed, except memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness, models

Step = Callable[[], object]


def rows() -> Iterator[harness.Row]:
    # Stock strategies in one process abort each other, so each case has its own.
    for case in (_many_small_variables, _transformer, _one_device, _large_variables):
        yield from harness.in_fresh_process(_on_four_cpus, case)
    peaks = [
        harness.in_fresh_process(_on_four_cpus, _peak_memory, pack) for pack in [True, False] * 2
    ]
    yield harness.Row(
        "4 large layers, 2 replicas: peak memory, packed over plain", peaks[::2], peaks[1::2], "MiB"
    )


def _on_four_cpus(fn: Callable[..., Any], *args: Any) -> Any:
    shared_vars.split_cpu(4)
    return fn(*args)


def _devices(count: int) -> list[str]:
    return [f"CPU:{i}" for i in range(count)]


def _adam(pack: bool) -> Any:
    return shared_vars.packed(keras.optimizers.Adam()) if pack else keras.optimizers.Adam()


def _start(
    strategy: Any, pack: bool, layers: int, width: int, jit_compile: bool = False
) -> tuple[Step, float]:
    """A training step, and the seconds it took to build the optimizer, trace and run it once."""
    with strategy.scope():
        model = models.dense_stack(layers, width)
    batch = tf.random.stateless_normal([8, width], [0, 0])
    begin = time.perf_counter()
    with strategy.scope():
        optimizer = _adam(pack)
        optimizer.build(model.trainable_variables)

    def replica(x: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - x))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    @tf.function(jit_compile=jit_compile)
    def step(x: tf.Tensor) -> None:
        strategy.run(replica, args=(x,))

    step(batch)
    return lambda: step(batch), time.perf_counter() - begin


def _race(
    sides: dict[str, Callable[[int], tuple[Step, float]]], layers: int, starts: int
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Start-up times and step times. A side takes a number of layers and calls `_start`."""
    steps: dict[str, Step] = {}
    start_ups: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side(2)  # What a process pays only once must not fall on the side that goes first.
    for _ in range(starts):
        for name, side in sides.items():
            steps[name], seconds = side(layers)
            start_ups[name].append(seconds)
    return start_ups, harness.interleave(steps)


def _many_small_variables() -> list[harness.Row]:
    stock = tf.distribute.MirroredStrategy(_devices(4))
    ours = shared_vars.MirroredStrategy(_devices(4))
    sides = {
        "plain": lambda layers: _start(stock, False, layers, 32),
        "ours": lambda layers: _start(ours, True, layers, 32),
        "alone": lambda layers: _start(stock, True, layers, 32),
    }
    start_ups, steps = _race(sides, layers=50, starts=2)
    case = "Adam, 50 dense layers of width 32, 4 replicas"
    return [
        harness.Row(f"{case}: step", steps["plain"], steps["ours"]),
        harness.Row(f"{case}: trace and first step", start_ups["plain"], start_ups["ours"]),
        harness.Row(
            f"{case}, packed under the stock strategy: step", steps["plain"], steps["alone"]
        ),
    ]


def _transformer() -> list[harness.Row]:
    random = np.random.default_rng(0)
    examples = random.normal(size=(160, 16, 32)).astype("float32"), random.integers(10, size=160)
    data = tf.data.Dataset.from_tensor_slices(examples).batch(8).cache().repeat()

    def fit(strategy: Any, pack: bool) -> Step:
        with strategy.scope():
            model = models.transformer(blocks=4, width=32)
            model.compile(_adam(pack), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return lambda: model.fit(data, steps_per_epoch=40, shuffle=False, verbose=0)

    calls = {
        "plain": fit(tf.distribute.MirroredStrategy(_devices(2)), pack=False),
        "ours": fit(shared_vars.MirroredStrategy(_devices(2)), pack=True),
    }
    times = harness.interleave(calls, rounds=9)
    case = "Transformer, 4 blocks of width 32, 2 replicas: `fit` for 40 steps"
    return [harness.Row(case, times["plain"], times["ours"])]


def _one_device() -> list[harness.Row]:
    def side(pack: bool, jit: bool) -> Callable[[int], tuple[Step, float]]:
        return lambda layers: _start(tf.distribute.get_strategy(), pack, layers, 32, jit)

    sides = {
        "plain": side(pack=False, jit=False),
        "packed": side(pack=True, jit=False),
        "`jit_compile=True`": side(pack=False, jit=True),
        "packed and `jit_compile=True`": side(pack=True, jit=True),
    }
    start_ups, steps = _race(sides, layers=50, starts=2)
    return [
        harness.Row(
            f"Adam, 50 dense layers, one device, {name}: {what}", times["plain"], times[name]
        )
        for name in list(sides)[1:]
        for what, times in [("step", steps), ("trace and first step", start_ups)]
    ]


def _large_step(pack: bool) -> Step:
    strategy = (shared_vars if pack else tf.distribute).MirroredStrategy(_devices(2))
    return _start(strategy, pack, layers=4, width=1024)[0]


def _large_variables() -> list[harness.Row]:
    steps = harness.interleave({"plain": _large_step(False), "ours": _large_step(True)}, 41, 0.1)
    return [harness.Row("4 large layers, 2 replicas: step", steps["plain"], steps["ours"])]


def _peak_memory(pack: bool) -> float:
    harness.seconds(_large_step(pack), repeats=20)
    return harness.peak_mib()
