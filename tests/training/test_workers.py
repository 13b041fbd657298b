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
    getattr(strategy, "partition", tf.function)(step)(*batch)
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


def assert_only_clear_batches_are_taken(strategy, rank):
    own, common = np.arange(4, dtype="float32") + 4 * rank, np.ones(4, "float32")
    step = strategy.partition(lambda a, b: tf.reduce_mean(a) * tf.reduce_sum(b))
    assert [float(step(*x)) for x in [(own, common[:3]), (own, own), (common, common)]] == [
        10.5,
        98,
        4,
    ]
    data = strategy.experimental_distribute_dataset(
        tf.data.Dataset.range(8, output_type=tf.float32).batch(8)
    )
    (shares,) = data
    assert float(step(shares, common)) == 14
    unclear = [(common[:3], own), (common, own), (own, common), (own, own[0]), (shares, own)]
    for arguments in unclear:
        with pytest.raises(ValueError, match="not certain"):
            step(*arguments)
    with pytest.raises(ValueError, match="more than their rows"):
        strategy.partition(tf.reduce_sum)(np.ones((2, 1 + rank)))


def on_replicas(strategy, own_rows=slice(None)):
    """Even shares, on which TensorFlow's numbers are one device's."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        metrics = [keras.metrics.RootMeanSquaredError(), keras.metrics.TruePositives(0.0)]
        model = compiled(
            keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")]), metrics=metrics
        )
    x, y = X[:8], Y[1][:8]
    logs = model.fit(x, y, batch_size=4, shuffle=False, verbose=0).history
    model.reset_metrics()
    logs = {
        "fit": [x[0] for x in logs.values()],
        "own": model.train_on_batch(x[own_rows], y[own_rows]),
    }
    return {
        **logs,
        "same": model.predict_on_batch(x[:7]),
        "outputs": model.predict_on_batch(x[own_rows]),
    }


def on_worker(rank):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    with strategy.scope():
        dropout = layers.Dropout(0.5, seed=1)
    masks = strategy.run(lambda: dropout(tf.ones([1, 64]), training=True))
    assert DEVICE_TYPE != "GPU" or rows_of_a_table_stay_equal(strategy, rank)
    assert_only_clear_batches_are_taken(strategy, rank)
    logs, report = train(strategy, slice(9, None) if rank else slice(9))
    for_replicas = shared_vars.MultiWorkerMirroredStrategy(step_written_for="replicas")
    logs.update(
        {
            f"replicas {k}": v
            for k, v in on_replicas(for_replicas, slice(4 * rank, 4 * rank + 4)).items()
        }
    )
    return logs, None if report else str(report), strategy.gather(masks, axis=0).numpy()


@pytest.mark.gpu_subset
def test_two_workers_train_like_one_device(run_cluster):  # noqa: F811
    expected, _ = train(tf.distribute.get_strategy())
    alone = on_replicas(tf.distribute.get_strategy())
    expected.update({f"replicas {k}": v for k, v in alone.items()})
    for logs, drift, masks in run_cluster(on_worker, replicas=2):
        assert_same_logs(logs, expected)
        assert len(np.unique(masks, axis=0)) == 4
        assert drift is None
