"""Two worker processes on one machine: the training step, and the cost of checking variables."""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import tensorflow as tf

import shared_vars
from benchmarks import harness, models

LAYERS = 50
STEP_ROUNDS, STEPS_PER_ROUND, BUILD_ROUNDS = 31, 5, 9


def rows() -> Iterator[harness.Row]:
    """Times are the chief's. One cluster runs both strategies, so that their runs interleave."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        (steps, builds), _ = pool.map(functools.partial(_worker, addresses), range(2))

    case = f"Two workers, {LAYERS} dense layers"
    yield harness.Row(f"{case}: Adam step, stock / ours", steps["stock"], steps["ours"])
    yield harness.Row(
        f"{case}: making the variables, ours with the check / stock",
        builds["ours"],
        builds["stock"],
    )


def _worker(addresses: list[str], index: int) -> tuple[dict[str, list[float]], ...]:
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    ours = shared_vars.MultiWorkerMirroredStrategy()
    stock = tf.distribute.MultiWorkerMirroredStrategy()
    steps = {
        "stock": _step(stock, keras.optimizers.Adam),
        "ours": _step(ours, keras.optimizers.Adam),
    }
    builds = {"stock": lambda: _build(stock), "ours": lambda: _build(ours)}
    return _in_lockstep(steps, STEP_ROUNDS, STEPS_PER_ROUND), _in_lockstep(builds, BUILD_ROUNDS, 1)


def _build(strategy: Any) -> keras.Model:
    with strategy.scope():
        return models.dense_stack(LAYERS)


def _step(strategy: Any, make_optimizer: Callable[[], Any]) -> Callable[[], object]:
    model = _build(strategy)
    with strategy.scope():
        optimizer = make_optimizer()
        optimizer.build(model.trainable_variables)

    def replica(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - x) ** 2)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    @tf.function
    def step(x: tf.Tensor) -> tf.Tensor:
        return strategy.reduce("MEAN", strategy.run(replica, (x,)), axis=None)

    return functools.partial(step, tf.random.normal((8, 16)))


def _in_lockstep(
    calls: dict[str, Callable[[], object]], rounds: int, repeats: int
) -> dict[str, list[float]]:
    """Like `harness.interleave`, but with fixed counts: the workers must make the same calls."""
    names = list(calls)
    for call in calls.values():
        harness.seconds(call, repeats)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(harness.scaled(rounds)):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(harness.seconds(calls[name], repeats))
    return samples
