"""Steps whose Python differs by replica, or has effects, get what they get without sharing."""

import dataclasses
import functools

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf

from tests.support import mirrored
from tests.tracing.dependent_steps import REFUSED
from tests.tracing.programs import REPLICAS, compare, latest, shares

SHARED = []


@SHARED.append
def own_containers(strategy):
    sizes = [1, 2]

    def step(x):
        parts, logs = [], {}
        for size in sizes:
            x += size
            parts.append(tf.add(x, np.sqrt(size, dtype="float32")))
        logs["sum"] = tf.add_n(parts)
        logs.update(count=tf.size(x))
        return logs, list(logs.values())

    return step


@SHARED.append
def settings_and_modules(strategy):
    @dataclasses.dataclass
    class Options:
        scale: float

    class Block(tf.Module):
        def __init__(self):
            self.weight = tf.Variable(2.0)
            self.linear = snt.Linear(2, w_init=snt.initializers.Ones())
            self.linear(tf.ones([1, 2]))

        def forget(self):
            self.weight = None

        def __call__(self, x):
            return self.linear(x) * self.weight

    block, options = Block(), Options(3.0)
    return lambda x: block(x) * options.scale / strategy.num_replicas_in_sync


@SHARED.append
def control_flow_by_autograph(strategy):
    def step(x):
        while tf.reduce_sum(x) < 60:
            x *= 2
        return x if x[0, 0] > 10 else -x

    return step


@pytest.mark.parametrize("make", REFUSED, ids=lambda make: make.__name__)
def test_each_replica_traces(make):
    run = compare(make, autograph=False)
    assert REFUSED[make] in run.reason
    assert run.traces == REPLICAS


@pytest.mark.quick
@pytest.mark.parametrize("make", SHARED, ids=lambda make: make.__name__)
def test_plain_python_is_traced_once(make):
    run = compare(make)
    assert (run.reason, run.traces) == (None, 1)


def test_prints_come_once_for_each_replica(capsys):
    strategy = mirrored(REPLICAS)
    tf.function(lambda: strategy.run(print, ("traced",)), autograph=False)()
    assert capsys.readouterr().out.count("traced") == REPLICAS


def test_tensors_can_leave_through_python_state():
    strategy, kept = mirrored(REPLICAS), []

    @tf.function
    def run(x):
        strategy.run(lambda x: kept.append(tf.reduce_sum(x)), (x,))
        return tf.stack(kept)

    assert run(shares(strategy)).numpy().tolist() == [10, 50, 90]


def test_a_function_without_source_is_shared_only_if_it_changes_no_container():
    strategy, scope = mirrored(REPLICAS), {"seen": []}
    for code, shared in [("lambda x: x + 1", True), ("lambda x: seen.append(1)", False)]:
        step = eval(code, scope)
        tf.function(functools.partial(strategy.run, step), autograph=False)((shares(strategy),))
        assert latest(strategy).shared == shared
    assert len(scope["seen"]) == REPLICAS
