"""A step of `fit` on two local workers, over what it cannot do without.

That floor is one process's step on the whole batch, plus one bare all-reduce of the gradient.
TensorFlow's own class runs tf_keras, since Keras 3's `fit` fails on it. PyTorch's DDP is measured
if PyTorch is installed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness, models, processes

LOGICAL_CPUS = 1
OURS, ALONE, STOCK, DDP = "ours", "one process", "TensorFlow's class", "PyTorch's DDP"
# Model: the rows of a batch, the steps that are timed together, and the rounds.
CASES = {"perceptron": (64, 30, 9), "encoder": (8, 3, 5)}
_side: dict[str, Any] = {}


def rows() -> Iterator[harness.Row]:
    workers = {OURS: 2, ALONE: 1}
    for side, package in ((STOCK, "tf_keras"), (DDP, "torch")):
        if importlib.util.find_spec(package):
            workers[side] = 2
    with contextlib.ExitStack() as stack:
        sides = {
            x: stack.enter_context(processes.started(n, _start, x)) for x, n in workers.items()
        }
        for name, (_, _, rounds) in CASES.items():
            turns = {side: (pools, _step, name) for side, pools in sides.items()}
            turns["all-reduce"] = sides[OURS], _all_reduce, name
            times = processes.take_turns(turns, rounds)
            floor = [a + b for a, b in zip(times.pop(ALONE), times.pop("all-reduce"))]
            for side, seconds in times.items():
                yield harness.Row(f"{name.capitalize()}: {side} / the floor", seconds, floor)


def _start(side: str, addresses: list[str], index: int) -> None:
    _side.update(name=side, index=index)
    if side == DDP:
        from benchmarks import torch_models

        torch_models.join(addresses, index)
    elif side == ALONE:
        _side["strategy"] = tf.distribute.get_strategy()
    else:
        task = {"type": "worker", "index": index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
        package = shared_vars if side == OURS else tf.distribute
        _side["strategy"] = package.MultiWorkerMirroredStrategy()


def _step(name: str) -> float:
    """The mean time from the end of one step to the end of the next, input included."""
    size, steps, _ = CASES[name]
    x, y = models.data_for(name, size * (steps + 1))
    if _side["name"] == DDP:
        from benchmarks import torch_models

        ends = torch_models.train(name, x, y, size)
    else:
        library, model = _model(name)
        ends = []
        clock = library.callbacks.LambdaCallback(
            on_batch_end=lambda *_, **__: ends.append(time.perf_counter())
        )
        model.fit(x, y, size, shuffle=False, callbacks=[clock], verbose=0)
    return float(np.mean(np.diff(ends)))


@functools.lru_cache(maxsize=1)
def _model(name: str) -> tuple[Any, Any]:
    library = importlib.import_module("tf_keras" if _side["name"] == STOCK else "keras")
    with _side["strategy"].scope():
        model = getattr(models, name)(library=library)
        loss = library.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(library.optimizers.AdamW(), loss)
    return library, model


def _all_reduce(name: str) -> float:
    return harness.seconds(_reducer(name), CASES[name][1])


@functools.lru_cache(maxsize=1)
def _reducer(name: str) -> Callable[[], object]:
    """One collective of TensorFlow's, with nothing of ours around it."""
    size = _model(name)[1].count_params()
    keys = {"group_size": 2, "group_key": 77, "instance_key": size, "ordering_token": []}

    @tf.function
    def reduce(vector: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.CollectiveReduceV2(input=vector, merge_op="Add", final_op="Id", **keys)

    return functools.partial(reduce, tf.ones([size]))
