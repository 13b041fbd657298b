"""Distributed iterators in functions, on their devices, and when the data fails."""

import gc
import os
import time

import pytest
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import transform

from tests.support import DEVICE_TYPE, devices, mirrored, per_replica


@pytest.fixture(scope="module")
def strategy():
    return mirrored()


def counting(strategy, rows=7, options=None):
    data = tf.data.Dataset.range(rows).map(lambda i: tf.cast(i, "float32")).batch(4)
    return strategy.experimental_distribute_dataset(data, options)


def total(strategy, batch):
    return strategy.reduce("SUM", batch, axis=0)


@pytest.mark.gpu_subset
def test_loops_in_functions(strategy):
    data = counting(strategy)

    @tf.function
    def over(data):
        result = 0.0
        for batch in data:
            result += total(strategy, batch)
        return result

    @tf.function
    def steps(iterator):
        result = 0.0
        for _ in tf.range(2):
            result = result * 100 + total(strategy, next(iterator))
        return result

    assert over(data) == tf.function(lambda: over.python_function(data))() == 21
    assert data.reduce(0.0, lambda state, batch: state + total(strategy, batch)) == 21
    assert [steps(iter(data)) for _ in range(2)] == [615, 615]
    assert steps.experimental_get_tracing_count() == 1


def test_an_eager_optional_can_be_a_functions_argument(strategy):
    optional = iter(counting(strategy)).get_next_as_optional()
    assert per_replica(strategy, tf.function(lambda x: x.get_value())(optional)) == [[0, 1], [2, 3]]


@pytest.mark.quick
@pytest.mark.gpu_subset
@pytest.mark.parametrize("to_device", [True, False])
def test_shares_are_where_the_options_say(strategy, to_device):
    options = tf.distribute.InputOptions(experimental_fetch_to_device=to_device)
    iterator = iter(counting(strategy, 5, options))
    for batch in (next(iterator), iterator.get_next_as_optional().get_value()):
        found = [share.device.rpartition("device:")[2] for share in batch.values]
        assert found == (devices() if to_device else ["CPU:0"] * 2)


@pytest.mark.gpu_subset
@pytest.mark.skipif(DEVICE_TYPE == "CPU", reason="needs accelerators")
def test_accelerators_hold_the_pipelines_that_prefetch_for_them(strategy):
    sources = iter(counting(strategy))._reader._iterators
    assert [x._iterator_resource.device.rpartition("device:")[2] for x in sources] == devices()


@pytest.mark.skipif(DEVICE_TYPE != "CPU", reason="accelerators have their own pipelines")
def test_iterating_on_the_host_traces_no_function(strategy, monkeypatch):
    data, traced = counting(strategy), []
    monkeypatch.setattr(transform, "CONCRETE_FUNCTION_CALLBACKS", [traced.append])
    assert len(list(data)) == 2
    assert traced == []


@pytest.mark.gpu_subset
@pytest.mark.parametrize(
    "rows",
    [
        lambda: tf.sparse.from_dense([[1.0, 0.0, 2.0]]),
        lambda: tf.RaggedTensor.from_row_lengths(tf.ones([2, 3]), [2]),
    ],
    ids=["sparse", "ragged"],
)
def test_an_empty_share_of_a_composite_keeps_its_width(strategy, rows):
    data = tf.data.Dataset.from_tensor_slices((rows(), [7])).batch(2)
    data = strategy.experimental_distribute_dataset(data)
    for fetch in (next, tf.function(lambda iterator: next(iterator))):
        x, y = fetch(iter(data))
        assert per_replica(strategy, y) == [[7], []]
        assert [(share.shape[0], share.shape[-1]) for share in x.values] == [(1, 3), (0, 3)]
        assert tf.reduce_all(x.values[0].values == rows().values)


def test_an_empty_share_keeps_none(strategy):
    data = strategy.distribute_datasets_from_function(
        lambda _: tf.data.Dataset.from_tensor_slices(([7], None)).batch(1)
    )
    x, absent = next(iter(data))
    assert (per_replica(strategy, x), absent.values) == ([[7], []], (None, None))


def test_a_replica_may_not_fetch(strategy):
    iterator = iter(counting(strategy))
    with pytest.raises(ValueError, match="replica_fn"):
        strategy.run(lambda: next(iterator))


def test_a_pipeline_for_each_replica():
    options = tf.distribute.InputOptions(
        experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA
    )
    strategy = mirrored()  # TensorFlow keeps this mode for the strategy's later datasets.
    data = strategy.distribute_datasets_from_function(
        lambda context: tf.data.Dataset.from_tensors([context.input_pipeline_id]), options
    )
    assert [per_replica(strategy, batch) for batch in data] == [[[0], [1]]]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_an_abandoned_iterator_leaves_no_thread(strategy):
    def threads():
        return len(os.listdir("/proc/self/task"))

    data = strategy.experimental_distribute_dataset(tf.data.Dataset.range(8).repeat().batch(4))
    next(iter(data))
    gc.disable()  # The threads must end without the collector's help.
    try:
        before = threads()
        for _ in range(10):
            next(iter(data))
        deadline = time.monotonic() + 10
        while threads() > before + 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert threads() <= before + 2  # The runtime's own pools may still grow a little.
    finally:
        gc.enable()
