"""Reductions and aggregated assigns in a function, cond or loop that a replica opens."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import executed_nodes, mirrored, per_replica

context = tf.distribute.get_replica_context
Aggregation = tf.VariableAggregation


def number(dtype=tf.float32):
    return tf.cast(context().replica_id_in_sync_group + 1, dtype)


def in_a_cond(fn):
    return lambda: tf.cond(number() > 0, fn, fn)


def in_a_loop(fn):
    return lambda: tf.map_fn(lambda _: fn(), tf.zeros([1]), fn_output_signature=tf.float32)[0]


def run(strategy, fn, nesting):
    if nesting == "function in an eager run":
        nested = tf.function(fn, autograph=False)
        return lambda: strategy.run(lambda: nested() + 0.0)
    nested = {"function": tf.function, "cond": in_a_cond, "loop": in_a_loop}[nesting](fn)
    return tf.function(lambda: strategy.run(lambda: nested()), autograph=False)


every_nesting = pytest.mark.parametrize(
    "nesting", ["function", "cond", "loop", "function in an eager run"]
)


@pytest.mark.gpu_subset
@every_nesting
@pytest.mark.parametrize(
    "reductions", [None, tf.distribute.ReductionToOneDevice()], ids=["default", "one device"]
)
def test_reductions_of_every_kind(nesting, reductions):
    strategy = mirrored(cross_device_ops=reductions)

    def step():
        rows = tf.range(number(tf.int32))
        sparse = tf.IndexedSlices(tf.ones_like(rows, tf.float32), rows, tf.constant([2]))
        mixed = [number(), number(tf.int32), number(tf.bfloat16), sparse]
        results = [
            *context().all_reduce("SUM", mixed),
            context().all_reduce("MEAN", number()),
            context().all_gather(rows, 0),
        ]
        flat = (tf.reshape(tf.convert_to_tensor(result), [-1]) for result in results)
        return tf.concat([tf.cast(result, tf.float32) for result in flat], 0)

    call = run(strategy, step, nesting)
    for _ in range(2):
        assert per_replica(strategy, call()) == [[3, 3, 3, 2, 1, 1.5, 0, 0, 1]] * 2


@pytest.mark.quick
@every_nesting
def test_aggregated_assigns(nesting):
    strategy = mirrored()
    kinds = Aggregation.SUM, Aggregation.MEAN, Aggregation.ONLY_FIRST_REPLICA
    with strategy.scope():
        variables = [tf.Variable(0.0, trainable=False, aggregation=kind) for kind in kinds]

    def step():
        return tf.add_n([variable.assign_add(number()) for variable in variables])

    call = run(strategy, step, nesting)
    call()
    assert per_replica(strategy, call()) == [11.0, 11.0]
    assert [per_replica(strategy, v) for v in variables] == [[6, 6], [3, 3], [2, 2]]


@pytest.mark.gpu_subset
def test_cross_device_ops_are_used_where_they_can_be_and_nccl_nowhere():
    chosen = tf.distribute.ReductionToOneDevice()
    strategy = mirrored(cross_device_ops=chosen)

    def step():
        return context().all_reduce("SUM", number()) + context().all_gather(number()[None], 0)[0]

    def hints(fn):
        call = tf.function(lambda: strategy.run(fn), autograph=False)
        nodes = executed_nodes(call)
        assert per_replica(strategy, call()) == [4, 4]
        return {x.attr["communication_hint"].s for x in nodes if x.op.startswith("Collective")}

    assert hints(step) == set()
    assert hints(in_a_cond(step)) == {b"ring"}


def gathered_gradient(wrap):
    x = tf.ones([number(tf.int32)])
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(wrap(lambda x: context().all_gather(x, 0))(x) * [1.0, 2.0, 3.0])
    return tape.gradient(total, x)


@pytest.mark.parametrize("nesting", ["function", "cond"])
def test_the_gradient_of_a_gather(nesting):
    strategy = mirrored()
    result = run(strategy, lambda: gathered_gradient(lambda fn: fn), nesting)()
    np.testing.assert_equal(per_replica(strategy, result), [[2.0], [4.0, 6.0]])


def test_an_eager_tape_over_a_reducing_function_is_an_error_and_no_hang():
    with pytest.raises(RuntimeError, match=r"strategy\.run inside a tf\.function"):
        mirrored().run(gathered_gradient, (tf.function,))
