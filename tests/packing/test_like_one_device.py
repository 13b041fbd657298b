"""An optimizer made under our strategy takes one device's steps, with owners or without."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import shared_vars
from tests.packing import training
from tests.packing.training import Run, assert_close, plain
from tests.support import mirrored

P = functools.partial


def scaled(make):
    return lambda: optimizers.LossScaleOptimizer(make(), 64.0, dynamic_growth_steps=2)


class Centralized(optimizers.SGD):
    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients([(g / tf.norm(g), v) for g, v in grads_and_vars])


EMA = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}
OPTIMIZERS = {
    "AdamW": P(optimizers.AdamW, 0.05, weight_decay=0.1),
    "clipnorm": P(optimizers.Nadam, 0.05, clipnorm=0.05),
    "clipvalue": P(optimizers.SGD, 0.1, 0.5, clipvalue=0.02, **EMA),
    "everything": scaled(
        P(optimizers.AdamW, 0.05, global_clipnorm=0.1, gradient_accumulation_steps=2, **EMA)
    ),
    "static scale": P(optimizers.SGD, 0.1, global_clipnorm=0.1, loss_scale_factor=64.0),
    "Lamb": P(optimizers.Lamb, 0.05),
    "Adafactor": P(optimizers.Adafactor, 0.05),
    "subclass": P(Centralized, 0.05, clipvalue=0.1),
}


@functools.cache
def strategy(replicas, pack):
    return mirrored(replicas, pack=pack)


def model():
    """Two buckets, a large variable, a constraint, and a table with repeated rows."""
    seeded = keras.initializers.RandomNormal(0, 0.3, seed=1)
    inputs = keras.Input((3,))
    tokens = keras.ops.cast(inputs > 0, "int32")
    small = keras.layers.Embedding(3, 2, embeddings_initializer=seeded, name="small")(tokens)
    large = keras.layers.Embedding(5000, 2, embeddings_initializer=seeded, name="large")(tokens)
    hidden = keras.layers.Flatten()(small + large)
    positive = keras.constraints.NonNeg()
    head = keras.layers.Dense(2, kernel_initializer=seeded, bias_constraint=positive, name="head")
    return keras.Model(inputs, head(hidden))


def assert_like_one_device(make, on, nest=None, model=model, steps=5, **step):
    ours, alone = (Run(make, plain, on=where, model=model) for where in (on, None))
    ours.step = ours.make_step(nest=nest, **step)
    assert_close(ours.train(steps).state(), alone.train(steps).state(), 1e-4)
    assert shared_vars.check_replicas([ours.model, ours.optimizer])
    return ours


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        pytest.param("everything", True, marks=[pytest.mark.quick, pytest.mark.gpu_subset]),
        *((name, True) for name in OPTIMIZERS if name != "everything"),
        *((name, False) for name in ("clipnorm", "clipvalue", "everything")),
    ],
)
def test_every_feature(name, pack):
    dense = ("static scale", "Lamb", "Adafactor", "subclass")  # As they need on one device.
    build = training.make_model if name in dense else model
    ours = assert_like_one_device(OPTIMIZERS[name], strategy(4 if pack else 2, pack), model=build)
    owners = shared_vars.packing_report(ours.optimizer).owners
    assert len(owners) == (4 if pack and name != "subclass" else 0)


NESTINGS = {
    "function": lambda step: tf.function(step, autograph=False)(),
    "cond": lambda step: tf.cond(tf.random.uniform([]) < 2, step, lambda: None),
    "loop": lambda step: tf.while_loop(lambda i: i < 1, lambda i: [(step(), i + 1)[1]], [0]),
}


@pytest.mark.parametrize(
    ("nesting", "name", "pack"),
    [
        pytest.param("function", "AdamW", True, marks=pytest.mark.gpu_subset),
        ("function", "clipnorm", False),
        ("cond", "everything", True),
        ("cond", "clipvalue", False),
        ("loop", "clipvalue", True),
        ("loop", "AdamW", False),
    ],
)
def test_a_step_in_a_nested_graph(nesting, name, pack):
    assert_like_one_device(OPTIMIZERS[name], strategy(2, pack), NESTINGS[nesting])


@pytest.mark.parametrize("nest", [None, NESTINGS["function"]], ids=["plain", "function"])
def test_an_eager_run(nest):
    assert_like_one_device(
        OPTIMIZERS["everything"], strategy(2, True), nest, steps=2, compile=plain
    )


@pytest.mark.parametrize("pack", [True, False])
def test_an_overflow_on_one_replica_skips_the_step_on_all(pack):
    def overflow_on_the_last(pairs):
        last = tf.distribute.get_replica_context().replica_id_in_sync_group == 1
        (gradient, variable), *rest = pairs
        return [(gradient + tf.where(last, np.inf, 0.0), variable), *rest]

    run = Run(scaled(optimizers.Adam), plain, on=strategy(2, pack))
    before = run.model.get_weights()
    run.make_step(overflow_on_the_last)()
    training.assert_same(run.model.get_weights(), before)
    assert (run.optimizer.iterations.numpy(), run.optimizer.dynamic_scale.numpy()) == (0, 32)
    assert shared_vars.check_replicas([run.model, run.optimizer])


@pytest.mark.parametrize("nest", [None, NESTINGS["cond"]], ids=["plain", "cond"])
@pytest.mark.parametrize("rule", [optimizers.SGD, optimizers.Adagrad])
def test_a_rule_that_changes_only_some_rows_sends_only_those(rule, nest):
    ours = assert_like_one_device(P(rule, 0.1), strategy(2, True), nest)
    assert nest or ours.ops()["ResourceScatterUpdate"] == 1


def test_central_storage_clips_the_whole_gradient():
    class Central(shared_vars.StrategyMixin, tf.distribute.experimental.CentralStorageStrategy):
        pass

    central = Central(["CPU:0", "CPU:1"], "CPU:0")
    assert_like_one_device(OPTIMIZERS["clipnorm"], central, model=training.make_model)


def test_float8_layers_keep_the_largest_magnitudes_of_all_replicas():
    """Their "gradients" are no sums."""

    def largest_input(on):
        with training.strategy(on).scope():
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
            model.layers[0].quantize("float8")
            model.compile("sgd", "mse", jit_compile=False)
        model.fit(training.X, training.Y, verbose=0)
        assert shared_vars.check_replicas(model)
        return model.layers[0].inputs_amax_history.numpy()[0]

    assert largest_input(strategy(2, True)) == largest_input(None) == np.abs(training.X).max()
