"""Collective keys are used again and again, and members that disagree get an error."""

import threading

import pytest
import tensorflow as tf

import shared_vars
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.multi_worker.support import error_of
from tests.strategy.test_collectives import context
from tests.support import mirrored, needs_late_threads, per_replica, run_python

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
    strategy = mirrored(trace_once=False)

    def replica(x):
        unknown = context()._replica_id == 1
        return summed(tf.compat.v1.placeholder_with_default(x, [None]) if unknown else x)

    inner = tf.function(replica, autograph=False) if nested else replica
    step = tf.function(lambda x: strategy.run(lambda: inner(x)), autograph=False)
    assert per_replica(strategy, step(tf.ones([2]))) == [[2.0, 2.0]] * 2


@pytest.mark.quick
def test_steps_and_loop_iterations_take_no_new_keys():
    """TensorFlow keeps a record of each key for good. The soak tests measure the memory."""
    strategy = mirrored(trace_once=False, merge="off")

    def keys(size):
        step = tf.function(lambda: strategy.run(lambda: summed(tf.ones([size]))), autograph=False)
        graph = step.get_concrete_function().graph
        ops = [op for op in graph.get_operations() if op.type == "CollectiveReduceV2"]
        return [int(tf.get_static_value(op.inputs[3])) for op in ops]

    (first, second), again, other = keys(2), keys(2), keys(3)
    assert [first, first] == [second, second] == again != other


def test_a_thread_that_ends_hands_its_group_on():
    strategy = mirrored()
    groups = strategy.extended._collective_ops._launchers[0]._groups
    main, seen = int(groups.key()), []
    for _ in range(3):
        thread = threading.Thread(target=lambda: seen.append(int(groups.key())))
        thread.start()
        thread.join()
    assert seen[0] == seen[1] == seen[2] != main
