"""Collective keys are used again and again, and members that disagree get an error."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

import shared_vars
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.multi_worker.support import error_of
from tests.strategy.test_collectives import context
from tests.support import devices, mirrored, needs_late_threads, per_replica, run_python

OUTLIVING = """
import atexit, sys, threading

def work():
    import tensorflow as tf
    import shared_vars

    strategy = shared_vars.MirroredStrategy(shared_vars.split_cpu(2))
    total = lambda: tf.distribute.get_replica_context().all_reduce("SUM", tf.ones([]))
    step = tf.function(lambda: strategy.reduce("SUM", strategy.run(total), None), autograph=False)
    print(float(step()))

import tensorflow  # TensorFlow itself cannot be imported that late.
threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
if sys.version_info < (3, 12):  # Later, an exit handler cannot start the replicas' threads.
    atexit.register(work)
else:
    atexit.register(print, 4.0)
"""


@needs_late_threads
def test_a_strategy_made_after_the_main_thread_has_ended():
    assert run_python("-c", OUTLIVING).split() == ["4.0", "4.0"]


def summed(x):
    return context().all_reduce("SUM", x)


def gathered(x):
    return context().all_gather(x[tf.newaxis], 0)


def of_lengths(strategy, lengths):
    return strategy.experimental_distribute_values_from_function(
        lambda replica: tf.ones([lengths[replica.replica_id_in_sync_group]])
    )


def disagree_then_agree(strategy, reduction, known):
    def replica(x):
        return reduction(x if known else tf.compat.v1.placeholder_with_default(x, [None]))

    step = tf.function(lambda x: strategy.run(replica, (x,)), autograph=False)
    error = error_of(lambda: step(of_lengths(strategy, [2, 3])))
    return error, per_replica(strategy, step(of_lengths(strategy, [2, 2])))[0]


def check(result, reduction):
    (kind, message), later = result
    assert kind == "InvalidArgumentError"
    assert "All replicas must" in message
    assert later == ([2.0, 2.0] if reduction is summed else [[1.0, 1.0]] * 2)


@pytest.mark.quick
@pytest.mark.gpu_subset
@pytest.mark.parametrize("known", [True, False], ids=["static", "dynamic"])
@pytest.mark.parametrize("reduction", [summed, gathered])
def test_unequal_sizes_are_an_error_that_the_strategy_survives(reduction, known):
    check(disagree_then_agree(mirrored(), reduction, known), reduction)


@pytest.mark.parametrize("lengths", [[2, 3], [2, 2, 1, 1]], ids=str)
@pytest.mark.parametrize("nested", [False, True], ids=["in the step", "in a function of it"])
def test_unequal_sizes_however_the_replicas_are_traced(lengths, nested):
    strategy, inner = mirrored(len(lengths)), tf.function(summed) if nested else summed
    step = tf.function(lambda x: strategy.run(lambda x: inner(x), (x,)), autograph=False)
    # If the failing op is in a nested function, TensorFlow may report what that failure cancelled.
    message = "All replicas must reduce tensors of one shape" + "|is cancelled" * nested
    with pytest.raises(tf.errors.OpError, match=message):
        step(of_lengths(strategy, lengths))


def worker(rank):
    return disagree_then_agree(shared_vars.MultiWorkerMirroredStrategy(), summed, known=rank == 0)


def test_unequal_sizes_on_two_workers(run_cluster):  # noqa: F811
    for result in run_cluster(worker):
        check(result, summed)


@pytest.mark.parametrize("nested", [False, True], ids=["in the step", "in a function of it"])
def test_a_size_that_only_one_replica_knows_while_tracing(nested):
    strategy = mirrored()

    def replica(x):
        unknown = context()._replica_id == 1
        return summed(tf.compat.v1.placeholder_with_default(x, [None]) if unknown else x)

    inner = tf.function(replica, autograph=False) if nested else replica
    step = tf.function(lambda x: strategy.run(lambda: inner(x)), autograph=False)
    assert per_replica(strategy, step(tf.ones([2]))) == [[2.0, 2.0]] * 2


@pytest.mark.quick
def test_steps_and_loop_iterations_take_no_new_keys():
    """TensorFlow keeps a record of each key for good. The soak tests measure the memory."""
    strategy = mirrored(merge="off")

    def keys(size):
        step = tf.function(lambda: strategy.run(lambda: summed(tf.ones([size]))), autograph=False)
        graph = step.get_concrete_function().graph
        ops = [op for op in graph.get_operations() if op.type == "CollectiveReduceV2"]
        return [int(tf.get_static_value(op.inputs[3])) for op in ops]

    (first, second), again, other = keys(2), keys(2), keys(3)
    assert [first, first] == [second, second] == again != other


def test_a_sweep_uses_the_same_groups_again():
    def trial(size):
        strategy = shared_vars.MirroredStrategy(devices()[:: (-1) ** size])
        step = tf.function(lambda: strategy.run(lambda: summed(tf.ones([size]))), autograph=False)
        for result in (step(), step.python_function()):
            assert per_replica(strategy, result) == [[2.0] * size] * 2
        inputs = step.get_concrete_function().captured_inputs
        (traced_key,) = (int(x) for x in inputs if x.dtype == tf.int32)
        return strategy, (traced_key, strategy.extended._collective_ops._launchers[0]._group_key)

    trials = [trial(size) for size in (1, 2, 3)]
    assert len({keys for _, keys in trials}) == 1


def test_two_strategies_in_one_function_keep_their_sums_apart():
    first, second = mirrored(), mirrored()

    def late_on(replica, value):
        if context()._replica_id == replica:
            value += tf.minimum(tf.reduce_sum(tf.random.uniform([300, 300]) ** 2), 0.0)
        return summed(value)

    @tf.function(autograph=False)
    def step(x):
        return first.run(late_on, (0, x)), second.run(late_on, (1, 10 * x))

    for _ in range(5):
        assert [per_replica(first, y) for y in step(tf.ones([]))] == [[2, 2], [20, 20]]


def test_trials_in_parallel_threads_keep_their_sums_apart():
    def trial(number):
        strategy, x = mirrored(), tf.constant(float(number))
        inner = tf.function(summed, autograph=False)
        eager_run = functools.partial(strategy.run, lambda: inner(x) + summed(x))
        steps = [eager_run, tf.function(eager_run, autograph=False)] * 10
        return {y for step in steps for y in per_replica(strategy, step())}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(trial, [1, 10, 100])) == [{4}, {40}, {400}]


def test_a_thread_that_ends_hands_its_group_on():
    strategy = mirrored()
    groups = strategy.extended._collective_ops._launchers[0]._groups
    main, seen = groups.lease().key, []
    for _ in range(3):
        thread = threading.Thread(target=lambda: seen.append(groups.lease().key))
        thread.start()
        thread.join()
    assert seen[0] == seen[1] == seen[2] != main
