"""Traced reductions in conds, loops and threads, and after failures."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import mirrored, per_replica


def context():
    return tf.distribute.get_replica_context()


def ranked(x):
    """`x` on the first replica, twice `x` on the second."""
    return x * tf.cast(context().replica_id_in_sync_group + 1, x.dtype)


def sparse_sum(x):
    slices = tf.IndexedSlices(ranked(x), tf.range(tf.size(x)), tf.shape(x))
    return tf.convert_to_tensor(context().all_reduce("SUM", slices))


def gathered_sum(x):
    return tf.reduce_sum(context().all_gather(ranked(x)[None], 0), 0)


def integer_sum(x):
    return tf.cast(context().all_reduce("SUM", tf.cast(ranked(x), tf.int32)), x.dtype)


# Each gives every replica three times its argument.
REDUCTIONS = {
    "dense": lambda x: context().all_reduce("SUM", ranked(x)),
    "sparse": sparse_sum,
    "gather": gathered_sum,
    "int32": integer_sum,
}
every_reduction = pytest.mark.parametrize("reduction", REDUCTIONS.values(), ids=REDUCTIONS)


def traced_step(reduction, **options):
    strategy = mirrored(**options)

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def step(x):
        return strategy.reduce("MEAN", strategy.run(reduction, (x,)), None)

    return step


@pytest.mark.gpu_subset
@every_reduction
def test_in_a_cond(reduction):
    step = traced_step(reduction)
    guarded = tf.function(lambda x: tf.cond(x[0] > 0, lambda: step(step(x)), lambda: x))
    assert [guarded(tf.constant([x])).numpy().tolist() for x in (1.0, -1.0, 2.0)] == [
        [9],
        [-1],
        [18],
    ]


@every_reduction
def test_in_a_loop_whose_shapes_change(reduction):
    step = traced_step(reduction)

    @tf.function
    def loop(count):
        total = 0.0
        for size in tf.range(1, count + 1):
            if size % 3 != 0:
                total += tf.reduce_sum(step(tf.ones([size])))
        return total

    assert [float(loop(tf.constant(count))) for count in (4, 0, 2)] == [21.0, 0.0, 9.0]


@pytest.mark.parametrize(
    "cross_device_ops", [tf.distribute.ReductionToOneDevice(), None], ids=["one device", "default"]
)
def test_a_step_that_returns_each_replicas_value_from_a_cond(cross_device_ops):
    strategy = mirrored(cross_device_ops=cross_device_ops)
    step = tf.function(lambda x: strategy.run(REDUCTIONS["dense"], (x,)))
    total = tf.function(lambda x: strategy.reduce("SUM", step(x), None))

    @tf.function
    def guarded(x):
        each = tf.cond(x > 0, lambda: list(step(x).values), lambda: [x, x])
        return tf.stack([*each, tf.cond(x > 0, lambda: total(x), lambda: x)])

    assert guarded(tf.constant(1.0)).numpy().tolist() == [3.0, 3.0, 6.0]
    assert guarded(tf.constant(-1.0)).numpy().tolist() == [-1.0] * 3


@pytest.mark.parametrize(
    ("cross_device_ops", "dtype"),
    [(tf.distribute.ReductionToOneDevice(), tf.float32), (None, tf.int32), (None, tf.float32)],
    ids=["one device", "int32", "default"],
)
@pytest.mark.parametrize("all_reduce", [False, True], ids=["reduce", "all_reduce"])
def test_summing_the_steps_own_input_in_a_cond(cross_device_ops, dtype, all_reduce):
    """TensorFlow returns an empty tensor, and no error."""
    strategy = mirrored(cross_device_ops=cross_device_ops)

    def replica(x):
        return context().all_reduce("SUM", tf.identity(x)) if all_reduce else tf.identity(x)

    step = tf.function(lambda x: strategy.reduce("SUM", strategy.run(replica, (x,)), None))
    guarded = tf.function(lambda x: tf.cond(x > 0, lambda: step(x), lambda: x))
    assert guarded(tf.constant(1, dtype)).numpy().tolist() == (4 if all_reduce else 2)


@every_reduction
@pytest.mark.parametrize("nested", [False, True], ids=["direct", "in a cond"])
def test_from_several_threads(reduction, nested):
    step = traced_step(reduction)
    guarded = tf.function(lambda x: tf.cond(x[0] >= 0, lambda: step(x), lambda: x))
    call = guarded.get_concrete_function(tf.TensorSpec([None])) if nested else step
    inputs = [np.full(1 + i % 3, i, "float32") for i in range(120)]
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda x: call(tf.constant(x)).numpy().tolist(), inputs))
    assert outputs == [(3 * x).tolist() for x in inputs]


def test_a_variable_made_from_the_steps_input():
    strategy, made = mirrored(), []

    def step(x):
        if not made:
            made.append(tf.Variable(x + 1))
        return context().all_reduce("SUM", made[0] * x)

    train = tf.function(lambda x: strategy.run(step, (x,)))
    assert [per_replica(strategy, train(tf.constant(x))) for x in (2.0, 1.0)] == [[12] * 2, [6] * 2]


def test_keras_runs_several_steps_at_once_with_a_short_last_batch():
    tokens = np.arange(28).reshape(14, 2) % 5

    def fit(steps_per_execution):
        with mirrored().scope():
            embedding = keras.layers.Embedding(5, 1, embeddings_initializer="ones")
            model = keras.Sequential([keras.Input((2,), dtype="int32"), embedding])
            model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
        model.fit(tokens, tokens[..., None], batch_size=4, shuffle=False, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_array_equal(fit(4), fit(1))


def test_strategies_in_one_process_do_not_collide():
    strategies = [(mirrored(replicas), size) for replicas, size in [(2, 1), (2, 5), (3, 1)]]
    for strategy, size in strategies * 2:

        def step(size=size):
            return context().all_reduce("SUM", tf.ones([size]))

        count = strategy.num_replicas_in_sync
        for fn in (step, tf.function(step)):
            assert per_replica(strategy, strategy.run(fn)) == [[count] * size] * count


def test_copies_of_a_used_strategy_reduce_in_conds_and_do_not_collide():
    original, reduction = mirrored(merge="all"), tf.function(REDUCTIONS["dense"])
    original.run(reduction, (tf.ones([1]),))
    for size, strategy in enumerate(
        [copy.deepcopy(original), copy.deepcopy(original), original], 2
    ):
        x = tf.ones([size])
        step = functools.partial(strategy.run, reduction, (x,))
        guarded = tf.function(lambda x, step=step: tf.cond(x[0] > 0, step, step))
        for result in (strategy.run(REDUCTIONS["dense"], (x,)), guarded(x)):
            assert per_replica(strategy, result) == [[3.0] * size] * 2
        assert strategy.merge == "all"


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_a_tensor_that_all_replicas_pass_counts_once_for_each(traced):
    strategy, x = mirrored(), tf.ones([1])

    def step():
        return context().all_reduce("SUM", x), context().all_gather(x, 0)

    results = strategy.run(tf.function(step) if traced else step)
    assert [per_replica(strategy, y) for y in results] == [[[2]] * 2, [[1, 1]] * 2]


def test_gather_outside_a_function():
    strategy = mirrored()
    for size in (1, 2):
        values = strategy.run(ranked, (tf.ones([size]),))
        assert strategy.gather(values, 0).numpy().tolist() == [1.0] * size + [2.0] * size


def test_a_compiled_reduction_has_constant_keys():
    """XLA does this on GPUs. On a CPU it cannot run, but it can be traced."""
    strategy = mirrored()
    launcher = strategy.extended._collective_ops._launchers[0]
    compiled = tf.function(lambda x: launcher.all_reduce(x), jit_compile=True)
    step = tf.function(lambda x: tf.cond(x > 1, lambda: compiled(x), lambda: x))
    caller = tf.function(lambda x: tf.cond(x > 0, lambda: step(x), lambda: x))
    graph = caller.get_concrete_function(tf.constant(1.0)).graph.as_graph_def()
    ops = [{node.op for node in function.node_def} for function in graph.library.function]
    (inner,) = (found for found in ops if "CollectiveReduceV2" in found)
    assert inner <= {"CollectiveReduceV2", "Const", "Identity", "NoOp"}
    assert not any("Placeholder" in found for found in ops)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("replica", [0, 1])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_a_python_error_in_a_replica_leaves_the_strategy_usable(error, replica, traced):
    strategy = mirrored()

    def step(fail):
        total = REDUCTIONS["dense"](tf.constant(1.0))
        if fail and context()._replica_id == replica:
            raise error("stop")
        return REDUCTIONS["dense"](total)

    fn = tf.function(step) if traced else step
    with pytest.raises(error, match="stop"):
        strategy.run(fn, (True,))
    assert per_replica(strategy, strategy.run(fn, (False,))) == [9.0, 9.0]


@pytest.mark.parametrize("replica", [0, 1])
@pytest.mark.parametrize("make", [mirrored, lambda: copy.deepcopy(mirrored())], ids=["new", "copy"])
def test_a_failed_op_in_a_replica_leaves_the_strategy_usable(make, replica):
    strategy = make()

    @tf.function
    def step(x):
        if context()._replica_id == replica:
            # The product makes this replica late, so the other waits in its very first collective.
            late = tf.reduce_sum(tf.random.uniform([600, 600]) @ tf.random.uniform([600, 600]))
            x = tf.debugging.check_numerics(x + tf.minimum(late, 0.0), "bad batch")
        return REDUCTIONS["dense"](x)

    for _ in range(5):
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad batch"):
            strategy.run(step, (tf.constant(np.nan),))
        assert per_replica(strategy, strategy.run(step, (tf.constant(1.0),))) == [3.0, 3.0]
