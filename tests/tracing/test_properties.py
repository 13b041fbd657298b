"""Random steps, some of which differ by replica, compute the same with and without sharing."""

import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.tracing.programs import ON_READ, compare

context = tf.distribute.get_replica_context


def weighted():
    weight = tf.Variable(2.0)
    return lambda x: x * weight


def accumulated():
    total = tf.Variable(0.0, **ON_READ)
    return lambda x: x + total.assign_add(tf.reduce_sum(x))


def summed():
    return lambda x: x - context().all_reduce("SUM", tf.reduce_sum(x))


def branching():
    return lambda x: tf.cond(tf.reduce_sum(x) > 30, lambda: -x, lambda: x + 1)


def by_rows():
    return lambda x: x + x.shape[0]


def numbered():
    return lambda x: x + tf.cast(context().replica_id_in_sync_group, tf.float32)


def indexed():
    return lambda x: x + context()._replica_id


def merged():
    def first(strategy, value):
        return tf.reduce_sum(strategy.experimental_local_results(value)[0])

    return lambda x: x + context().merge_call(first, (x,))


SYMMETRIC = [weighted, accumulated, summed, branching, by_rows, numbered]
DEPENDENT = [indexed, merged]


@settings(max_examples=10)
@given(
    symmetric=st.lists(st.sampled_from(SYMMETRIC), min_size=1, max_size=3),
    dependent=st.none() | st.sampled_from(DEPENDENT),
    position=st.integers(0, 3),
    rows=st.sampled_from([(2, 2), (2, 2, 2), (2, 2, 1), (1, 0, 0)]),
)
@example(symmetric=SYMMETRIC, dependent=None, position=0, rows=(2, 2, 1))
def test_sharing_changes_nothing(symmetric, dependent, position, rows):
    makers = [*symmetric[:position], *filter(None, [dependent]), *symmetric[position:]]

    def make(strategy):
        stages = [maker() for maker in makers]

        def step(x):
            for stage in stages:
                x = stage(x)
            return x

        return step

    run = compare(make, rows=rows, autograph=False)
    assert run.traces == (len(rows) if dependent else len(set(rows)))
