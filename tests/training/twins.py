"""Builds a model on one device and under a strategy, and compares what the two do."""

import keras
import numpy as np
import pytest

import shared_vars
from tests.support import mirrored

no_warnings = pytest.mark.filterwarnings(
    "error::UserWarning:tests", "error::UserWarning:shared_vars"
)
CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def rows(count, *shape, seed=0):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype("float32")


def dense(*middle, cls=keras.Sequential, outputs=1):
    hidden = keras.layers.Dense(5, "tanh")
    return cls([keras.Input((4,)), hidden, *middle, keras.layers.Dense(outputs)])


def compiled(model, loss="mse", **options):
    model.compile(keras.optimizers.SGD(0.05), loss, **options)
    return model


def twins(make, strategy=None):
    """The model that `make` returns, alone and mirrored, with the same weights."""
    keras.utils.set_random_seed(0)
    alone = make()
    with (strategy or mirrored(3)).scope():
        many = make()
    many.set_weights(alone.get_weights())
    return alone, many


def assert_same_logs(got, expected):
    assert list(got) == list(expected)
    for name, values in expected.items():
        assert np.isfinite(values).all(), name
        np.testing.assert_allclose(got[name], values, err_msg=name, **CLOSE)


def assert_same_weights(many, alone):
    assert len(many.weights) == len(alone.weights)
    for ours, theirs in zip(many.weights, alone.weights):
        assert np.isfinite(theirs.numpy()).all(), theirs.path
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), err_msg=ours.path, **CLOSE)
    report = shared_vars.check_replicas(many)
    assert report, str(report)


def fit(model, *data, **options):
    """The history, and the logs after each batch. By default, 3 replicas get 2, 2, 2 rows."""
    batches = []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: batches.append(logs))
    options = {"batch_size": 6, "epochs": 2, "shuffle": False, "verbose": 0, **options}
    history = model.fit(*data, callbacks=[note], **options).history
    by_batch = {f"batch {name}": [np.asarray(x[name]) for x in batches] for name in batches[0]}
    return {**history, **by_batch}


def assert_fit_alike(make, *data, strategy=None, **options):
    alone, many = twins(make, strategy)
    assert_same_logs(fit(many, *data, **options), fit(alone, *data, **options))
    assert_same_weights(many, alone)
    return alone, many
