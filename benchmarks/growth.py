"""Cost at 10,000 variables over cost at 1,000. Linear growth is 10x."""

from __future__ import annotations

import cProfile
import functools
import gc
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

import shared_vars
from benchmarks import harness
from benchmarks.harness import Row

SIZES = (1_000, 10_000)


def matching(count: int) -> Callable[[], Any]:
    """A second tower whose names all differ from the first's by a counter."""
    store = shared_vars.VariableStore()
    zero = tf.zeros([1])

    def tower(device: int) -> None:
        with tf.variable_creator_scope(shared_vars.make_fn(store, device)):
            for index in range(device * count, (device + 1) * count):
                tf.Variable(zero, name=f"dense_{index}/kernel")

    tower(0)
    return functools.partial(tower, 1)


def chain(variables: list[tf.Variable]) -> tf.Tensor:
    return functools.reduce(tf.matmul, variables, tf.ones([1, 1]))


def function_rewrite(count: int) -> Callable[[], Any]:
    variables = [tf.Variable([[1.0]]) for _ in range(count)]
    inner = tf.function(lambda: chain(variables), autograph=False)
    fn = shared_vars.function(lambda: inner(), merge="all", autograph=False)
    return functools.partial(shared_vars.explain, fn)


@functools.cache
def graph(count: int) -> bytes:
    with tf.Graph().as_default() as built:
        tf.identity(chain([tf.Variable([[1.0]]) for _ in range(count)]), "y")
    return built.as_graph_def().SerializeToString()


def graph_rewrite(count: int) -> Callable[[], Any]:
    graph_def = tf.compat.v1.GraphDef.FromString(graph(count))
    return functools.partial(shared_vars.merge_graph, graph_def, "y:0", merge="all")


def python_peak(call: Callable[[], Any]) -> float:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def python_calls(call: Callable[[], Any]) -> float:
    """A count of work, which neither caches nor the garbage collector affect."""
    with cProfile.Profile() as profile:
        call()
    return sum(entry.callcount for entry in profile.getstats()) / 1000


def rows() -> Iterator[Row]:
    for name, prepare in [
        ("Matching", matching),
        ("Rewriting a function", function_rewrite),
        ("Rewriting a graph", graph_rewrite),
    ]:
        calls = {str(size): prepare(size) for size in SIZES}
        for call in calls.values():
            call()
        # A full collection would walk TensorFlow and both models, and bill whichever call it hit.
        gc.collect()
        gc.freeze()
        small, large = harness.interleave(calls, rounds=5).values()
        yield Row(f"{name}: time", large, small)
        small, large = ([python_peak(call) for _ in range(2)] for call in calls.values())
        yield Row(f"{name}: peak of Python's heap", large, small, "MiB")
        small, large = ([python_calls(call) for _ in range(2)] for call in calls.values())
        yield Row(f"{name}: Python calls", large, small, "thousand")
