"""Input on two workers with two replicas each."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.support import per_replica

Policy = tf.data.experimental.AutoShardPolicy


def shares_seen(strategy, rank):
    def sharded(policy):
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = policy
        data = tf.data.Dataset.range(9).batch(6).with_options(options)
        return strategy.experimental_distribute_dataset(data)

    uneven = strategy.distribute_datasets_from_function(
        lambda _: tf.data.Dataset.range(1 + 8 * rank).batch(2)
    )
    datasets = [sharded(Policy.DATA), sharded(Policy.OFF), uneven]
    return [[per_replica(strategy, batch) for batch in data] for data in datasets]


class Doubling(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(2))

    def call(self, x):
        return self.dense(keras.ops.cast(x, "float32"))


def worker(rank):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = Doubling()
        model.compile("sgd", "mae", metrics=["mae"])
    x = np.arange(1, 12, dtype="uint8")[:, None]
    batches = tf.data.Dataset.from_tensor_slices(x).batch(6)
    own_order = ((part,) for part in np.split(np.roll(x, rank), [6]))
    sources = [(x, 5), (batches,), (own_order,)]
    return {
        "one row": model.evaluate(x[:1], np.zeros(1, "int32"), verbose=0)[1],
        "predictions": [model.predict(*data, verbose=0) for data in sources],
        "ours": shares_seen(strategy, rank),
        "stock": shares_seen(tf.distribute.MultiWorkerMirroredStrategy(), rank),
    }


@pytest.mark.gpu_subset
def test_two_workers(run_cluster):  # noqa: F811
    for result in run_cluster(worker, replicas=2):
        assert result["ours"] == result["stock"]
        assert result["one row"] == 2
        for predictions in result["predictions"]:
            assert predictions.ravel().tolist() == list(range(2, 24, 2))
