"""Replica order is the order of the device list, whichever order TensorFlow gives its ring."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.support import devices, per_replica

context = tf.distribute.get_replica_context


def first_replica_variable(strategy):
    with strategy.scope():
        return tf.Variable(-1.0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)


def check_every_collective(strategy, wrap):
    """`wrap(step)` returns a function that runs the step on the replicas."""
    first, count = first_replica_variable(strategy), strategy.num_replicas_in_sync

    def step():
        index = context().replica_id_in_sync_group
        rows = tf.fill([index + 1], tf.cast(index, tf.float32))
        first.assign(rows[0] + 7)
        slices = tf.IndexedSlices(rows, tf.cast(rows, tf.int32), tf.constant([count]))
        with tf.GradientTape() as tape:
            tape.watch(rows)
            joined = context().all_gather(rows, 0)
            loss = tf.reduce_sum(joined**2) / (2 * count)
        columns = context().all_gather(rows[None], 1)[0]
        summed = context().all_reduce("SUM", slices)
        return joined, columns, summed.values, tf.convert_to_tensor(tape.gradient(loss, rows))

    *everywhere, gradients = wrap(step)()
    expected = [index for index in range(count) for _ in range(index + 1)]
    local = len(strategy.extended.worker_devices)
    for result in everywhere:
        assert per_replica(strategy, result) == [expected] * local
    np.testing.assert_allclose(strategy.gather({"in": gradients}, 0)["in"], expected, rtol=1e-6)
    assert per_replica(strategy, first) == [7] * local


def check_predict(strategy):
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    rows = np.arange(4.0 * strategy.num_replicas_in_sync, dtype="float32")[:, None]
    np.testing.assert_array_equal(model.predict(rows, len(rows) // 2, verbose=0), rows)


def shuffled(**options):
    a, b, c = devices(3)
    return shared_vars.MirroredStrategy([c, a, b], **options)  # Not its own inverse.


def traced(strategy, inner=lambda step: step):
    return lambda step: tf.function(lambda: strategy.run(inner(step)), autograph=False)


def in_a_function(step):
    nested = tf.function(step, autograph=False)
    return lambda: nested()


@pytest.mark.gpu_subset
@pytest.mark.parametrize("how", ["eager", "traced", "nested"])
def test_an_unsorted_device_list(how):
    strategy = shuffled()
    wrap = {
        "eager": lambda step: lambda: strategy.run(step),
        "nested": traced(strategy, in_a_function),
    }.get(how, traced(strategy))
    check_every_collective(strategy, wrap)


def test_predict_with_an_unsorted_device_list():
    check_predict(shuffled())


def test_the_first_replicas_python_value_in_a_nested_function():
    strategy = shuffled()
    first = first_replica_variable(strategy)
    traced(strategy, in_a_function)(lambda: first.assign(context()._replica_id + 7.0) + 0)()
    assert per_replica(strategy, first) == [7] * 3


def worker(rank):
    groups = set()
    for eager in (False, True):
        strategy = shared_vars.MultiWorkerMirroredStrategy()
        wrap = (lambda step, on=strategy: lambda: on.run(step)) if eager else traced(strategy)
        check_every_collective(strategy, wrap)
        groups.add(strategy.extended._cross_device_ops._launchers[0]._group_key)
    check_predict(strategy)
    return len(groups)


def test_two_strategies_in_turn_on_several_workers(run_cluster):  # noqa: F811
    assert run_cluster(worker, replicas=2) == [1, 1]
