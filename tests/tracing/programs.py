"""Runs one program with and without shared traces."""

import numpy as np
import tensorflow as tf

from tests.support import mirrored, per_replica

REPLICAS = 3
ON_READ = {
    "synchronization": tf.VariableSynchronization.ON_READ,
    "aggregation": tf.VariableAggregation.SUM,
}


def shares(strategy, rows=(2,) * REPLICAS):
    """A different matrix of two columns for each replica."""

    def share(context):
        index = context.replica_id_in_sync_group
        values = np.arange(2 * rows[index], dtype="float32").reshape(-1, 2)
        return tf.constant(values + 10 * index + 1)

    return strategy.experimental_distribute_values_from_function(share)


def latest(strategy):
    return strategy.tracing_report().runs[-1]


def outcome(make, trace_once, rows=(2,) * REPLICAS, autograph=True):
    """Two calls of the step that `make(strategy)` returns, alone or with its Python state."""
    strategy = mirrored(len(rows), trace_once=trace_once)
    with strategy.scope():
        made = make(strategy)
    step, state = made if isinstance(made, tuple) else (made, lambda: None)
    run = tf.function(lambda x: strategy.run(step, (x,)), autograph=autograph)
    x = shares(strategy, rows)
    results = [[per_replica(strategy, y) for y in tf.nest.flatten(run(x))] for _ in range(2)]
    return (results, state()), latest(strategy)


def compare(make, **options):
    """Asserts that sharing changes nothing, and returns what the report says."""
    expected, _ = outcome(make, False, **options)
    actual, run = outcome(make, True, **options)
    assert actual == expected
    return run
