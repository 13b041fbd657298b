"""`shared_vars.function` beside `tf.function` and a frozen graph, at batch 1."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import (  # noqa: TID251
    convert_variables_to_constants_v2,
)

import shared_vars
from benchmarks import harness, models
from benchmarks.harness import Row

WRAPPERS = {"stock": tf.function, "ours": shared_vars.function}


def example(model: keras.Model) -> tf.Tensor:
    return tf.ones([1, *model.input_shape[1:]])


def contenders(model: keras.Model) -> dict[str, Callable[[], Any]]:
    """One call of the model as a tf.function, a shared_vars.function and a frozen graph."""
    x = example(model)

    def call(x: tf.Tensor) -> tf.Tensor:
        return model(x)

    fns = {name: wrap(call) for name, wrap in WRAPPERS.items()}
    fns["frozen"] = convert_variables_to_constants_v2(fns["stock"].get_concrete_function(x))
    return {name: functools.partial(fn, x) for name, fn in fns.items()}


def start_up(side: str) -> float:
    """Seconds to build, trace and first call the dense stack."""

    def run() -> None:
        model = models.dense_stack()
        WRAPPERS[side](lambda x: model(x))(example(model))

    tf.constant(0)
    return harness.seconds(run)


def large_peak(side: str) -> float:
    model = models.dense_stack(2, 4096)
    fn = WRAPPERS[side](lambda x: model(x))
    for _ in range(20):
        fn(example(model))
    return harness.peak_mib()


def rows() -> Iterator[Row]:
    dense = models.dense_stack()
    for name, model in [
        ("200 dense layers", dense),
        ("MobileNetV2", models.mobilenet()),
        ("Transformer", models.transformer()),
        ("4 large variables", models.dense_stack(2, 4096)),
    ]:
        times = harness.interleave(contenders(model))
        yield Row(f"{name}: `tf.function` / ours", times["stock"], times["ours"])
        yield Row(f"{name}: frozen / ours", times["frozen"], times["ours"])

    compiled = {
        side: functools.partial(wrap(dense.__call__, jit_compile=True), example(dense))
        for side, wrap in WRAPPERS.items()
    }
    times = harness.interleave(compiled)
    yield Row(
        "200 dense layers, `jit_compile`: `tf.function` / ours", times["stock"], times["ours"]
    )

    times = harness.alternate(start_up, WRAPPERS)
    yield Row("Build, trace and first call: ours / `tf.function`", times["ours"], times["stock"])
    peaks = harness.alternate(large_peak, WRAPPERS, rounds=3)
    yield Row("4 large variables, peak memory: ours / stock", peaks["ours"], peaks["stock"], "MiB")
