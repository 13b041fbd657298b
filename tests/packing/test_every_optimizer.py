"""Every optimizer that Keras ships takes one device's steps, in its weights and its slots."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import shared_vars
from tests.support import OLDEST_KERAS, mirrored

WRAPPERS = {
    "LossScaleOptimizer": lambda cls: cls(optimizers.Adam(0.01), 1.0),
    "MultiOptimizer": lambda cls: cls(
        lambda variable, pair=(optimizers.Adam(), optimizers.SGD()): pair[variable.shape[0] > 9]  # noqa: B008
    ),
}
CLASSES = {
    name: cls
    for name, cls in vars(optimizers).items()
    if isinstance(cls, type) and issubclass(cls, optimizers.Optimizer) and name != "Optimizer"
}
if OLDEST_KERAS:
    del CLASSES["Muon"]  # It fails on TensorFlow's backend there, also with no strategy.
# Two that share a bucket and one that is large, for dense gradients and for sparse ones.
SHAPES = {"bias": (3,), "kernel": (4, 3), "wide": (90, 100)}
SHAPES.update(small_embedding=(5, 2), large_embedding=(4200, 2))
ROWS = 4000


@functools.cache
def strategy(pack):
    return mirrored(pack=pack)


def gradients(step):
    """For each variable, two replicas' values and rows. Row 0 is listed thousands of times."""
    random, result = np.random.default_rng(step), []
    for name, shape in SHAPES.items():
        if "embedding" in name:
            rows = random.integers(1, shape[0], (2, ROWS)) * (random.random((2, ROWS)) < 0.1)
            # Multiples of 1/1024 have the same sum, and sum of squares, in any order.
            result.append(((random.integers(1, 9, (2, ROWS, 2)) / 1024).astype("f"), rows))
        else:
            result.append((random.normal(size=(2, *shape)).astype("f"), None))
    return result


def trained(make, on=None, late=False, steps=3):
    """The weights and the optimizer. Without a strategy, one device gets both replicas' parts.

    That device steps eagerly: if a traced step builds the optimizer, Keras loses what it assigns.
    """
    random = np.random.default_rng(0)
    with (on or tf.distribute.get_strategy()).scope():
        weights = [
            keras.Variable(random.normal(size=shape).astype("f"), name=name)
            for name, shape in SHAPES.items()
        ]
        optimizer = make()
        if not late:
            optimizer.build(weights)

    def apply(parts):
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        given = []
        for (values, rows), weight in zip(parts, weights):
            if rows is None:
                given.append(values[number] if on else tf.reduce_sum(values, 0))
                continue
            values, rows = (
                x[number] if on else tf.concat(tf.unstack(x), 0) for x in (values, rows)
            )
            given.append(tf.IndexedSlices(values, rows, tf.shape(weight, tf.int64)))
        optimizer.apply_gradients(zip(given, weights))

    run = apply
    if on:
        quick = tf.autograph.experimental.do_not_convert(apply)
        run = tf.function(lambda parts: on.run(quick, (parts,)), autograph=False)
    for step in range(steps):
        run(tf.nest.map_structure(lambda x: x if x is None else tf.constant(x), gradients(step)))
    return weights, optimizer


def assert_alike(ours, alone, tolerance=1e-5):
    ours, alone = ([*weights, *optimizer.variables] for weights, optimizer in (ours, alone))
    assert len(ours) == len(alone)
    for actual, expected in zip(ours, alone):
        floor = tolerance / 10 * np.abs(expected.numpy()).max()
        np.testing.assert_allclose(
            actual.numpy(), expected.numpy(), tolerance, floor, False, expected.path
        )
    assert shared_vars.check_replicas(ours)


@pytest.mark.parametrize("name", CLASSES)
def test_built_early_or_by_the_first_step(name):
    make = functools.partial(WRAPPERS.get(name, lambda cls: cls(0.01)), CLASSES[name])
    alone = trained(make)
    for late in (False, True):
        ours = trained(make, strategy(True), late)
        assert_alike(ours, alone)
        assert len(shared_vars.packing_report(ours[1]).owners) == len(SHAPES)


@pytest.mark.gpu_subset
@pytest.mark.parametrize("betas", [(0.9, 0.99999), (0.9999, 0.0)])
def test_adam_with_betas_that_float32_rounds_badly(betas):
    make = functools.partial(optimizers.Adam, 0.01, *betas)
    assert_alike(trained(make, strategy(True)), trained(make), 2e-6)


class StartsFromTheWeights(optimizers.Adam):
    def build(self, variables):
        super().build(variables)
        for momentum, variable in zip(self._momentums, variables):
            self.assign(momentum, variable)


class BuiltInItsOwnMethod(StartsFromTheWeights):
    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients(grads_and_vars)


@pytest.mark.parametrize(
    ("cls", "pack"), [(StartsFromTheWeights, False), (BuiltInItsOwnMethod, True)]
)
def test_what_a_late_build_assigns_reaches_every_copy(cls, pack):
    assert_alike(trained(cls, strategy(pack), late=True), trained(cls))


def test_a_restore_that_waits_for_build_wins_over_what_it_assigns(tmp_path):
    weights, saved = trained(StartsFromTheWeights, steps=1)
    path = tf.train.Checkpoint(optimizer=saved, weights=weights).write(f"{tmp_path}/saved")
    with strategy(True).scope():
        ours = (
            [keras.Variable(tf.zeros(weight.shape)) for weight in weights],
            StartsFromTheWeights(),
        )
    status = tf.train.Checkpoint(optimizer=ours[1], weights=ours[0]).read(path)
    ours[1].build(ours[0])
    status.assert_consumed()
    assert_alike(ours, (weights, saved), 0)


@pytest.mark.skipif("MultiOptimizer" not in CLASSES, reason="this Keras has no MultiOptimizer")
def test_optimizers_that_a_wrapper_finds_only_when_it_is_built_step_once():
    def make():
        pair = optimizers.Adam(0.01), optimizers.SGD(0.1)
        inner = optimizers.MultiOptimizer(lambda variable: pair[variable.shape[0] > 9])
        return optimizers.LossScaleOptimizer(inner, 1.0)

    assert_alike(trained(make, strategy(True), steps=1), trained(make, steps=1))


def test_float64_gradients_are_clipped_in_float64():
    with strategy(True).scope():
        weight, optimizer = (
            tf.Variable([0, 0], dtype="float64"),
            optimizers.SGD(1.0, global_clipnorm=1),
        )
    strategy(True).run(lambda: optimizer.apply([tf.constant([3e30, 4e30], "float64")], [weight]))
    np.testing.assert_allclose(weight.numpy(), [-0.6, -0.8], 1e-12)


def test_weights_that_the_first_traced_step_makes():
    def bias_after_a_step(cls):
        with strategy(True).scope():
            layer, optimizer = keras.layers.Dense(1, bias_initializer="ones"), cls(0.25)

        @tf.autograph.experimental.do_not_convert
        def step():
            layer(tf.ones([1, 1]))
            optimizer.apply([tf.ones_like(weight) for weight in layer.weights], layer.weights)

        tf.function(lambda: strategy(True).run(step), autograph=False)()
        return [copy.numpy().item() for copy in layer.bias.value.values]

    assert bias_after_a_step(optimizers.Adam) == pytest.approx([0.75, 0.75], 1e-5)
    with pytest.raises(ValueError, match="Build the model before its first step"):
        bias_after_a_step(StartsFromTheWeights)
