"""Two workers with two replicas each."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shared_vars
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.support import DEVICE_TYPE
from tests.training.programs import contrastive, descend
from tests.training.twins import assert_same_logs, compiled, dense, rows

X, Y = rows(15, 4), [rows(15, 1, seed=1), abs(rows(15, 1, seed=2))]


def train(strategy, own_rows=slice(None)):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        inputs = keras.Input((4,))
        x = layers.Dense(3, activity_regularizer="l2")(inputs)
        x = layers.BatchNormalization()(x)
        model = keras.Model(inputs, [layers.Dense(1, "sigmoid", name=name)(x) for name in "ab"])
        optimizer = keras.optimizers.SGD(0.1, global_clipnorm=0.5)
        model.compile(optimizer, ["mse", keras.losses.Dice()], metrics=[["mae"], []])
    logs = model.fit(X, Y, batch_size=8, epochs=1, shuffle=False, verbose=0).history
    for name, part in (("same batch", slice(5)), ("own batches", own_rows)):
        model.reset_metrics()  # Keras 3.10 does not.
        logs[name] = model.train_on_batch(X[part], [y[part] for y in Y])
    logs["outputs"] = model.predict_on_batch(X[:5])
    logs["own outputs"] = model.predict_on_batch(X[own_rows])
    logs["weights"] = np.concatenate([x.ravel() for x in model.get_weights()])
    logs["loop"] = in_a_loop(strategy)
    return logs, shared_vars.check_replicas(model)


def in_a_loop(strategy):
    """The weights after a step with a loss that pairs rows. The last replica has none."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = compiled(dense(), contrastive)
        model.optimizer.build(model.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(y=y, y_pred=model(x))
        descend(model, tape, loss)

    data = tf.data.Dataset.from_tensor_slices((X[:5], Y[0][:5])).batch(8)
    batch = next(iter(strategy.experimental_distribute_dataset(data)))
    tf.function(lambda batch: strategy.run(step, batch))(batch)
    return np.concatenate([x.ravel() for x in model.get_weights()])


def rows_of_a_table_stay_equal(strategy, rank):
    """Emulated GPUs round alike, so one worker's rows are made to differ as a real GPU's would."""
    with strategy.scope():
        tables = [tf.Variable(tf.ones([5000, 4])) for _ in range(2)]
        optimizer = keras.optimizers.Adam()
        optimizer.build(tables[:1])
    for copy in (copy for table in tables for copy in table.values):
        copy.scatter_add(tf.IndexedSlices(tf.fill([1, 4], rank * 1e-6), tf.constant([3])))

    def step(ids):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(tf.gather(table, ids) ** 2) for table in tables)
        first, second = tape.gradient(loss, tables)
        optimizer.apply([first], tables[:1])
        tables[1].scatter_sub(second)

    assert not shared_vars.check_replicas(tables)
    strategy.partition(step)(tf.constant([3, 3, 7, 3, 9]))
    return shared_vars.check_replicas([tables, optimizer])


def on_worker(rank):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    with strategy.scope():
        dropout = layers.Dropout(0.5, seed=1)
    masks = strategy.run(lambda: dropout(tf.ones([1, 64]), training=True))
    assert DEVICE_TYPE != "GPU" or rows_of_a_table_stay_equal(strategy, rank)
    logs, report = train(strategy, slice(9, None) if rank else slice(9))
    return logs, None if report else str(report), strategy.gather(masks, axis=0).numpy()


@pytest.mark.gpu_subset
def test_two_workers_train_like_one_device(run_cluster):  # noqa: F811
    expected, _ = train(tf.distribute.get_strategy())
    for logs, drift, masks in run_cluster(on_worker, replicas=2):
        assert_same_logs(logs, expected)
        assert len(np.unique(masks, axis=0)) == 4
        assert drift is None
