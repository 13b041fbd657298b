"""What each rewrite is worth on a CPU. These figures decide what "auto" does.

Every side has our dispatch, so the ratios show the rewrites alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

import shared_vars
from benchmarks import functions, harness, models
from benchmarks.harness import Row

SIDES = ("unmerged", "auto", "all")


def traced(fn: Callable[..., Any], merge: Any) -> Any:
    if merge == "unmerged":
        return functions.dispatch_only(fn, autograph=False)
    return shared_vars.function(fn, merge=merge, autograph=False)


def towers(model: keras.Model, devices: list[int], merge: str) -> Callable[[], Any]:
    """Each entry of `devices` applies the model, which lives on the first CPU, once more."""

    def call(x: tf.Tensor) -> tf.Tensor:
        for device in devices:
            with tf.device(f"CPU:{device}"):
                x = model(x)
        return x

    return functools.partial(traced(call, merge), functions.example(model))


def adam_step(merge: str) -> Callable[[], Any]:
    strategy = shared_vars.MirroredStrategy(shared_vars.split_cpu(4))
    with strategy.scope():
        model, optimizer = models.dense_stack(20, 32), keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)

    def step() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones([8, 32])))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return traced(lambda: strategy.run(step), merge)


def adam_start_up(merge: str) -> float:
    shared_vars.split_cpu(4)
    return harness.seconds(adam_step(merge))


def rows() -> Iterator[Row]:
    deep, shallow = models.dense_stack(), models.dense_stack(50)
    cases = [
        ("200 dense layers", functools.partial(towers, deep, [0])),
        ("50 layers, 4 times on their own device", functools.partial(towers, shallow, [0] * 4)),
        ("50 layers, 4 times on another device", functools.partial(towers, shallow, [1] * 4)),
        ("Adam step, 4 replicas", adam_step),
    ]
    for name, prepare in cases:
        times = harness.interleave({merge: prepare(merge) for merge in SIDES}, 21)
        yield Row(f"{name}: unmerged / auto", times["unmerged"], times["auto"])
        yield Row(f"{name}: unmerged / all", times["unmerged"], times["all"])
    times = harness.alternate(adam_start_up, ("auto", "all"), rounds=2)
    yield Row("Adam step, trace and first call: all / auto", times["all"], times["auto"])
