"""Helpers for tests: devices, strategies, models, and a view of what really ran."""

import collections
import itertools
import os
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras
from tensorflow.python.eager import context

import shared_vars
from benchmarks import models
from shared_vars.functions import capabilities

ROOT = pathlib.Path(__file__).parent.parent
DEVICE_TYPE = os.environ.get("SHARED_VARS_TEST_DEVICE", "CPU")
DEVICE_COUNT = len(tf.config.get_visible_devices("GPU")) if DEVICE_TYPE == "GPU" else 4
EMULATED = DEVICE_TYPE == "GPU" and "EMULATED_GPUS" in os.environ
CATALOGUE = models.CATALOGUE
MODES = ("off", "auto", "all")
OLDEST_KERAS = keras.__version__.startswith("3.10.")
needs_xla = pytest.mark.skipif(EMULATED, reason="emulated GPUs have no XLA")
needs_late_threads = pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3),
    reason="this Python starts no thread once the main one has ended",
)
every_framework = pytest.mark.parametrize(
    "framework", [keras, tf_keras, snt], ids=lambda module: module.__name__
)


def cpus(count=2):
    return [f"CPU:{index}" for index in range(count)]


def devices(count=2):
    """The devices under test: logical CPUs, or GPUs under `./dev gpu`."""
    if count > DEVICE_COUNT:
        pytest.skip(f"needs {count} devices")
    return [f"{DEVICE_TYPE}:{index}" for index in range(count)]


def mirrored(replicas=2, **options):
    return shared_vars.MirroredStrategy(devices(replicas), **options)


def per_replica(strategy, value):
    return [np.asarray(x).tolist() for x in strategy.experimental_local_results(value)]


def each_replica(fn, replicas=2):
    """What `fn(index)` returns in each replica of an eager run."""
    results, index = [], itertools.count()
    mirrored(replicas).run(lambda: results.append(fn(next(index))))
    return results


def multiplier(framework, factor, name=None):
    """A layer, built on its first call, that multiplies one feature by `factor`."""
    constant = framework.initializers.Constant(factor)
    if framework is snt:
        return snt.Linear(1, w_init=constant, name=name)
    return framework.layers.Dense(1, kernel_initializer=constant, name=name)


def executed_nodes(call):
    """The nodes of the graphs that the runtime ran, after inlining, placement and Grappler."""
    capabilities.eager_functions()  # Its one probe would be counted.
    context.context().clear_kernel_cache()  # Graphs are recorded when they are instantiated.
    context.enable_run_metadata()
    try:
        context.export_run_metadata()  # Drops what earlier calls left.
        call()
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    return [node for graph in graphs for part in graph.partition_graphs for node in part.node]


def executed(call):
    """How many nodes of each op ran."""
    return collections.Counter(node.op for node in executed_nodes(call))


def total(report, field):
    return sum(getattr(device, field) for device in report.devices.values())


def reasons(report):
    return {entry.reason for entry in report.entries} - {None}


def run_python(*arguments, python=sys.executable, timeout=600):
    """The output of a new interpreter, which must succeed."""
    result = subprocess.run(
        [python, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        cwd=ROOT,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
