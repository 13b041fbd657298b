"""The catalogue of models, on one device and on many."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from shared_vars.variables import sharding
from tests.partition import catalogue
from tests.partition.catalogue import BATCH, CATALOGUE, assert_alike, integers, normal
from tests.support import DEVICE_COUNT, EMULATED, devices, mirrored, needs_xla

ALONE = tf.distribute.get_strategy()


@functools.cache
def on_one_device(name, **options):
    return catalogue.outcome(name, ALONE, **options)


def kinds(strategy):
    exchanges = [x for run in strategy.tracing_report().runs for x in run.exchanges]
    return {x.kind for x in exchanges if x.op != "result"}


def exchange_count(run):
    return max((x.number for x in run.exchanges), default=0)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.quick, pytest.mark.gpu_subset] * (x == "two_towers"))
        for x in CATALOGUE
    ],
)
def test_four_replicas(name):
    strategy = mirrored(min(4, DEVICE_COUNT))
    assert_alike(name, catalogue.outcome(name, strategy), on_one_device(name))
    assert all(run.partitioned for run in strategy.tracing_report().runs)
    assert ("gather" in kinds(strategy)) == CATALOGUE[name].gathers, strategy.tracing_report()


class Central(shared_vars.StrategyMixin, tf.distribute.experimental.CentralStorageStrategy):
    pass


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("convolutional", lambda: Central(devices(2))),
        ("two_towers", lambda: Central(devices(2))),
        ("adversarial", lambda: mirrored(pack=False)),
    ],
)
def test_other_strategies(name, make):
    assert_alike(name, catalogue.outcome(name, make()), on_one_device(name))


def _some_in_ci(names, others, in_ci):
    """All pairs. Those that are not `in_ci` are left to the soak run."""
    pairs = itertools.product(names, others)
    return [pytest.param(*x, marks=[] if x in in_ci else [pytest.mark.soak]) for x in pairs]


@pytest.mark.parametrize(
    ("name", "kind"),
    _some_in_ci(
        CATALOGUE,
        ["ReductionToOneDevice", "HierarchicalCopyAllReduce", "NcclAllReduce"],
        {
            ("half_precision", "ReductionToOneDevice"),
            ("convolutional", "HierarchicalCopyAllReduce"),
        },
    ),
)
def test_each_kind_of_cross_device_ops(name, kind):
    if EMULATED and kind == "NcclAllReduce":
        pytest.skip("emulated GPUs have no NCCL")
    strategy = mirrored(min(4, DEVICE_COUNT), cross_device_ops=getattr(tf.distribute, kind)())
    assert_alike(name, catalogue.outcome(name, strategy), on_one_device(name))


@pytest.mark.parametrize(
    ("name", "options"),
    [("half_precision", {"steps_per_execution": 2}), ("adversarial", {"run_eagerly": True})],
)
def test_other_ways_to_step(name, options):
    assert_alike(name, catalogue.outcome(name, mirrored(), **options), on_one_device(name))


@needs_xla
@pytest.mark.parametrize(
    ("name", "shard"),
    _some_in_ci(
        [x for x in CATALOGUE if x != "ragged_and_sparse"],  # One device cannot compile that one.
        [False, True],
        [("adversarial", False)],
    ),
)
def test_under_xla(name, shard, recwarn, monkeypatch):
    monkeypatch.setattr(sharding, "SMALLEST_BYTES", 40)
    strategy = mirrored(shard=shard)
    got = catalogue.outcome(name, strategy, jit_compile=True)
    assert_alike(name, got, on_one_device(name, jit_compile=True))
    report = strategy.tracing_report()
    if name == "recurrent":  # Its backward loop has an exchange, so the lists reach another stage.
        assert all(x.reason.startswith("a list") for run in report.runs for x in run.uncompiled)
    else:
        assert all(run.compiled for run in report.runs), report
    assert not [x for x in recwarn if "jit_compile" in str(x.message)]


@pytest.mark.parametrize(("sync", "most"), [(None, 2 * 2 + 1), (False, 1)])
def test_exchanges_of_batch_normalization(sync, most):
    """Each of the two layers costs one exchange forwards and one backwards, or none."""
    strategy = mirrored(sync_batch_norm=sync)
    with strategy.scope():
        model = catalogue.convolutional()
    model.train_on_batch(normal(8, 8, 2)[:BATCH], integers(3)[:BATCH])
    assert 0 < exchange_count(strategy.tracing_report().runs[-1]) <= most


def test_default_shuffle_takes_one_devices_order():
    def weights(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        model.fit(normal(4), normal(1), batch_size=BATCH, epochs=2, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_allclose(weights(mirrored()), weights(ALONE), atol=1e-6)


@pytest.mark.parametrize("legacy", [False, True])
def test_tf_keras(legacy):
    def outcome(strategy):
        tf_keras.utils.set_random_seed(0)
        layers = tf_keras.layers
        with strategy.scope():
            stack = [layers.Conv2D(3, 3, input_shape=(6, 6, 2)), layers.BatchNormalization()]
            stack += [layers.Dropout(0.2), layers.Flatten(), layers.Dense(1, "sigmoid")]
            model = tf_keras.Sequential(stack)
            optimizers = tf_keras.optimizers.legacy if legacy else tf_keras.optimizers
            optimizer = optimizers.Adam(0.01, epsilon=1e-2, global_clipnorm=0.5)
            model.compile(optimizer, "binary_crossentropy", [tf_keras.metrics.AUC(name="auc")])
        x, y, sizes = normal(6, 6, 2), integers(2, 1), {"batch_size": BATCH, "verbose": 0}
        history = model.fit(x, y, shuffle=False, epochs=2, **sizes).history
        results = [model.evaluate(x, y, **sizes), model.predict(x, **sizes)]
        return [*history.values(), *results, *model.get_weights()]

    got, expected = outcome(mirrored(min(4, DEVICE_COUNT))), outcome(ALONE)
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected):
        np.testing.assert_allclose(ours, theirs, 2e-4, 2e-5)
