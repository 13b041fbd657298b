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
from shared_vars.functions import hooks
from shared_vars.functions.merged_call import Planner

WRAPPERS = {"stock": tf.function, "ours": shared_vars.function}


def example(model: keras.Model) -> tf.Tensor:
    return tf.ones([1, *model.input_shape[1:]])


class _MergesNothing(Planner):
    def merged_call(self, concrete: Any) -> None:
        return None


def dispatch_only(fn: Callable[..., Any], **options: Any) -> Any:
    """A function that picks its trace as ours do, and then runs it unmerged. "off" does neither."""
    return hooks.install(tf.function(fn, **options), _MergesNothing("auto"))


def contenders(model: keras.Model) -> dict[str, Callable[[], Any]]:
    """One call of the model. All but "stock" have our dispatch, the frozen graph too."""
    x = example(model)

    def call(x: tf.Tensor) -> tf.Tensor:
        return model(x)

    fns = {name: wrap(call) for name, wrap in {**WRAPPERS, "unmerged": dispatch_only}.items()}
    frozen = convert_variables_to_constants_v2(fns["stock"].get_concrete_function(x))
    fns["frozen"] = dispatch_only(lambda x: frozen(x)[0], autograph=False)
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
        times = harness.interleave(contenders(model), 20)
        yield Row(f"{name}: `tf.function` / ours", times["stock"], times["ours"])
        yield Row(f"{name}: what dispatch gives", times["stock"], times["unmerged"])
        yield Row(f"{name}: what merging gives on top", times["unmerged"], times["ours"])
        yield Row(f"{name}: ours / frozen, same dispatch", times["ours"], times["frozen"])

    compiled = {
        side: functools.partial(wrap(dense.__call__, jit_compile=True), example(dense))
        for side, wrap in WRAPPERS.items()
    }
    times = harness.interleave(compiled)
    yield Row(
        "200 dense layers, `jit_compile`: `tf.function` / ours", times["stock"], times["ours"]
    )

    times = harness.alternate(start_up, WRAPPERS, rounds=3)
    yield Row("Build, trace and first call: ours / `tf.function`", times["ours"], times["stock"])
    peaks = harness.alternate(large_peak, WRAPPERS, rounds=2)
    yield Row("4 large variables, peak memory: ours / stock", peaks["ours"], peaks["stock"], "MiB")
