"""Workers that shard their weights, average them and stop early never wait for each other in vain.

Those features all run eager ops between the steps, where workers that lag could fall out of step.
"""

import random
import time

import keras
import pytest
import tensorflow as tf

import shared_vars
from shared_vars.variables import sharding
from tests.multi_worker.support import BATCH, assert_close, assert_equal, data, make_model

FITS = 10


def fit_often(strategy, fits, lag=lambda *_, **__: None):
    """No epoch counts as better than the first, so each `fit` is stopped after its third."""
    with strategy.scope():
        model = make_model(0)
        model.compile(keras.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5), "mse")
    x, y = data(BATCH + 3)
    hooks = ("on_train_batch_end", "on_test_begin", "on_epoch_end", "on_train_end")
    for _ in range(fits):
        callbacks = [
            keras.callbacks.LambdaCallback(**dict.fromkeys(hooks, lag)),
            keras.callbacks.SwapEMAWeights(),
            keras.callbacks.EarlyStopping(min_delta=10, patience=2, restore_best_weights=True),
        ]
        history = model.fit(x, y, BATCH, 5, 0, callbacks, validation_data=(x, y), shuffle=False)
        assert history.epoch == [0, 1, 2]
    return model


def worker(rank, fits):
    sharding.SMALLEST_BYTES = 64
    strategy = shared_vars.MultiWorkerMirroredStrategy(shard=True, timeout=60, give_up_after=60)
    draws = random.Random(rank)
    model = fit_often(strategy, fits, lambda *_, **__: time.sleep(draws.choice([0, 0, 0.05])))
    assert not isinstance(model.layers[1].kernel.value, tf.distribute.DistributedValues)
    return model.get_weights()


@pytest.mark.soak
def test_sharding_with_ema_and_early_stopping_on_workers_that_lag(run_cluster):
    first, second = run_cluster(worker, replicas=2, fits=FITS)
    assert_equal(first, second)
    assert_close(first, fit_often(tf.distribute.get_strategy(), FITS).get_weights())
