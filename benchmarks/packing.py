"""Packed updates in a hand-written step. Each ratio is the plain optimizer over the other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

import shared_vars
from benchmarks import harness, models

Step = Callable[[], object]


def rows() -> Iterator[harness.Row]:
    # Stock strategies in one process abort each other, so each case has its own.
    for case in (_many_small_variables, _one_device):
        yield from harness.in_fresh_process(_on_four_cpus, case)


def _on_four_cpus(fn: Callable[..., Any], *args: Any) -> Any:
    shared_vars.split_cpu(4)
    return fn(*args)


def _devices(count: int) -> list[str]:
    return [f"CPU:{i}" for i in range(count)]


def _step(strategy: Any, pack: bool, jit_compile: bool = False) -> Step:
    batch = tf.random.stateless_normal([8, 32], [0, 0])
    with strategy.scope():
        model, optimizer = models.dense_stack(50, 32), keras.optimizers.Adam()
        if pack:
            shared_vars.packed(optimizer)
        optimizer.build(model.trainable_variables)

    def replica(x: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x) - x)) / 1024
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    @tf.function(jit_compile=jit_compile)
    def step(x: tf.Tensor) -> None:
        strategy.run(replica, args=(x,))

    return lambda: step(batch)


def _many_small_variables() -> list[harness.Row]:
    stock = tf.distribute.MirroredStrategy(_devices(4))
    sides = {
        "plain": (stock, False),
        "our strategy, which packs": (shared_vars.MirroredStrategy(_devices(4)), False),
        "packing alone, under TensorFlow's strategy": (stock, True),
    }
    steps = {name: _step(strategy, pack) for name, (strategy, pack) in sides.items()}
    return _against_plain("4 replicas", steps)


def _one_device() -> list[harness.Row]:
    alone = tf.distribute.get_strategy()
    steps = {
        "plain": _step(alone, pack=False),
        "packed": _step(alone, pack=True),
        "`jit_compile=True`": _step(alone, pack=False, jit_compile=True),
        "packed and `jit_compile=True`": _step(alone, pack=True, jit_compile=True),
    }
    return _against_plain("one device", steps)


def _against_plain(where: str, steps: dict[str, Step]) -> list[harness.Row]:
    times = harness.interleave(steps)
    plain = times.pop("plain")
    return [
        harness.Row(f"Adam step, 50 dense layers, {where}: {name}", plain, seconds)
        for name, seconds in times.items()
    ]
