"""tf_keras's training and validation use the same collective keys, and must never overlap.

Two collectives with one key that run at once abort with "Second consumer arrived for key".
"""

import random
import time

import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from tests.multi_worker.support import BATCH, assert_close, data, make_model

EPOCHS = 50


def fit(strategy, epochs, *callbacks):
    """Each epoch is short, so that training and validation take turns often."""
    with strategy.scope():
        model = make_model(0, tf_keras)
        model.compile(tf_keras.optimizers.SGD(0.01), "mse", metrics=["mae"])
    batches = tf.data.Dataset.from_tensor_slices(data(BATCH + 3)).batch(BATCH)
    options = {"validation_data": batches, "callbacks": list(callbacks), "verbose": 0}
    model.fit(batches, epochs=epochs, **options)
    return model


def worker(rank, epochs):
    draws = random.Random(rank)

    def lag(*_, **__):
        time.sleep(draws.choice([0, 0, 0.02]))

    lags = tf_keras.callbacks.LambdaCallback(on_batch_end=lag, on_test_begin=lag, on_epoch_end=lag)
    model = fit(shared_vars.MultiWorkerMirroredStrategy(), epochs, lags)
    return model.get_weights(), len(model.history.history["val_loss"])


@pytest.mark.soak
@pytest.mark.parametrize("replicas", [1, 2])
def test_training_and_validation_take_turns_on_workers_that_lag(run_cluster, replicas):
    (first, epochs), (second, _) = run_cluster(worker, replicas=replicas, epochs=EPOCHS)
    assert epochs == EPOCHS
    assert_close(first, second)
