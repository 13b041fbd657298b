"""What is sharded, and how a sharded variable behaves."""

import gc
import json
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from tests.sharding.twins import ONE_DEVICE, assert_close, make_model, sharded
from tests.support import DEVICE_TYPE, mirrored


def variable(shape, strategy=None):
    with (strategy or sharded()).scope():
        return tf.Variable(np.arange(np.prod(shape), dtype="f").reshape(shape))


def test_a_seed_gives_one_devices_weights():
    ours = make_model(sharded())
    assert [x.shape[0] for x in ours.weights[0].value.shards] == [9, 10, 10]
    assert [x.device[-5:] for x in ours.weights[0].value.shards] == [
        f"{DEVICE_TYPE}:{at}" for at in range(3)
    ]
    assert_close(ours.get_weights(), make_model(ONE_DEVICE).get_weights(), 1e-6)


@pytest.mark.parametrize("shape", [(29, 2), (4, 17), (61,)])
@pytest.mark.parametrize("wrap", [lambda fn: fn, tf.function], ids=["eager", "traced"])
def test_reads_lookups_writes_and_gradients(shape, wrap):
    def results(weight):
        look_up, square = wrap(lambda ids: tf.gather(weight, ids)), wrap(lambda: weight * weight)
        with tf.GradientTape(persistent=True) as tape:
            rows, squares = look_up(tf.constant([[3, 0], [shape[0] - 1, 3]], tf.int64)), square()
        sparse, dense = tape.gradient(rows, weight), tape.gradient(squares, weight)
        weight.assign_sub(dense).scatter_add(sparse)
        weight[1].assign(weight[2])
        return [rows, sparse.values, sparse.indices, dense, weight.numpy()]

    assert_close(results(variable(shape)), results(variable(shape, ONE_DEVICE)), 0)


def test_gradients_through_conds_and_loops():
    def gradient(weight):
        @tf.function
        def differentiate(ids):
            with tf.GradientTape() as tape:
                total = tf.reduce_sum(tf.recompute_grad(lambda x: x * weight)(tf.ones([])))
                for turn in tf.range(3):
                    total += tf.reduce_sum(tf.gather(weight, ids + turn) ** 2)
                    if turn > 0:
                        total += tf.reduce_sum(weight * weight)
            return tape.gradient(total, weight)

        return differentiate

    ids, ours = tf.constant([1, 20, 5]), gradient(variable((29, 2)))
    expected = gradient(variable((29, 2), ONE_DEVICE))(ids)
    assert_close([ours(ids), sharded().partition(ours)(ids)], [expected] * 2)


def test_raw_ops_get_no_handle():
    with pytest.raises(AttributeError, match="is sharded, so it has no handle"):
        variable((60,)).handle  # noqa: B018


def test_the_shards_are_freed_after_a_traced_lookup():
    weight = variable((29, 2))
    tf.function(weight.sparse_read)([3])
    part = weakref.ref(weight.shards[0].handle)
    del weight
    gc.collect()
    assert part() is None


@pytest.mark.skipif(DEVICE_TYPE != "CPU", reason="a GPU does not check ids")
@pytest.mark.parametrize("row", [-1, 29])
def test_a_row_that_does_not_exist(row):
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        tf.gather(variable((29, 2)), [0, row])


def test_replicas_write_once_and_read_it_back():
    weight = variable((60,))
    seen = sharded().run(lambda: tf.reduce_sum(weight.assign_add(tf.ones([60]))))
    assert [float(x) for x in seen.values] == [sum(range(1, 61))] * 3

    def nested():
        tf.cond(tf.random.uniform([]) < 2, lambda: weight.assign(weight * 2)[0], lambda: 0.0)

    with pytest.raises(RuntimeError, match="inside a function, cond or loop"):
        tf.function(lambda: sharded().run(nested), autograph=False)()


def test_the_report():
    model = make_model(sharded(), keras.optimizers.Adam)
    with sharded().scope():
        state = model.add_weight((60,), name="state", trainable=False, aggregation="mean")
    report = shared_vars.packing_report(model)
    assert [(x.variable, x.axis, x.part_bytes) for x in report.sharded] == [
        ("table/embeddings", 0, (72, 80, 80)),
        ("out/kernel", 1, (80, 96, 96)),
    ]
    assert [(x.weight_bytes, x.slot_bytes) for x in report.devices.values()] == [
        (152 + 68 + 240, 2 * (152 + 68)),
        (176 + 68 + 240, 2 * 176),
        (176 + 68 + 240, 2 * 176),
    ]
    assert f"not sharded: {state.path}: it aggregates" in str(report)
    assert json.loads(json.dumps(report.as_dict()))["sharded"][1]["axis"] == 1


@pytest.mark.parametrize("options", [{"pack": False}, {"like_one_device": False}])
def test_it_needs_owners(options):
    with pytest.raises(ValueError, match="shard=True needs"):
        mirrored(shard=True, **options)
