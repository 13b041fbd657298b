"""Each trap in docs/loops.md springs, and each remedy works.

A failure here may mean that TensorFlow or Keras has mended a trap. Then take it off the page.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from shared_vars import check_replicas
from tests.support import cpus, per_replica


@pytest.fixture(params=[tf.distribute, shared_vars], ids=["tensorflow", "ours"])
def strategy(request):
    if request.param is shared_vars:
        return shared_vars.MirroredStrategy(cpus(4))
    # TensorFlow's strategies in one process would share collective keys.
    return tf.distribute.MirroredStrategy(cpus(4), tf.distribute.ReductionToOneDevice())


def assign_replica_number(strategy, **options):
    with strategy.scope():
        variable = tf.Variable(0.0, trainable=False, **options)

    def replica():
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        variable.assign(tf.cast(number, tf.float32))

    strategy.run(replica)
    return variable


def test_an_assign_in_a_replica_changes_one_copy(strategy):
    variable = assign_replica_number(strategy)
    assert variable.numpy() == 0
    assert check_replicas(variable).findings[0].differences == {"CPU:1": 1, "CPU:2": 2, "CPU:3": 3}


def test_an_aggregation_keeps_the_copies_equal(strategy):
    variable = assign_replica_number(strategy, aggregation=tf.VariableAggregation.MEAN)
    assert per_replica(strategy, variable) == [1.5] * 4


def test_a_local_variable_is_combined_when_read(strategy):
    variable = assign_replica_number(
        strategy,
        aggregation=tf.VariableAggregation.SUM,
        synchronization=tf.VariableSynchronization.ON_READ,
    )
    assert variable.numpy() == 6
    assert check_replicas(variable)


def test_a_layer_that_relates_rows_sees_one_share(strategy):
    centered = keras.layers.Lambda(lambda rows: rows - tf.reduce_mean(rows, 0))
    rows = tf.data.Dataset.from_tensors(np.arange(8, dtype="float32"))
    batch = next(iter(strategy.experimental_distribute_dataset(rows)))
    assert per_replica(strategy, strategy.run(centered, (batch,))) == [[-0.5, 0.5]] * 4
