"""Layers that draw random numbers or keep state."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shared_vars
from tests.support import mirrored, per_replica
from tests.training.programs import Running
from tests.training.twins import (
    CLOSE,
    assert_fit_alike,
    assert_same_logs,
    assert_same_weights,
    compiled,
    dense,
    fit,
    no_warnings,
    rows,
    twins,
)

pytestmark = no_warnings
X, Y = rows(8, 4), rows(8, 1, seed=1)


@pytest.mark.quick
@pytest.mark.gpu_subset
@pytest.mark.parametrize("traced", [True, False])
def test_each_replica_draws_its_own_numbers(traced):
    strategy = mirrored(2)
    with strategy.scope():
        generator = keras.random.SeedGenerator(1)
        dropout, crop = layers.Dropout(0.5, seed=1), layers.RandomBrightness(0.5)
        recurrent = layers.SimpleRNN(32, recurrent_dropout=0.5)
        attention = layers.MultiHeadAttention(2, 2, dropout=0.5)
        x = rows(1, 6, 4)
        recurrent(x), attention(x, x)

    def draw():
        return [
            keras.random.normal([4], seed=generator),
            keras.random.normal([4]),
            dropout(tf.ones([64]), training=True),
            crop(tf.fill([2, 1, 1, 3], 128.0), training=True),
            recurrent(x, training=True),
            attention(x, x, training=True),
        ]

    step = tf.function(lambda: strategy.run(draw)) if traced else lambda: strategy.run(draw)
    for draws in zip(step(), step()):
        assert len({str(value) for both in draws for value in per_replica(strategy, both)}) == 4
    assert per_replica(strategy, generator.state.value) == [[1, 2]] * 2


def test_a_seeded_run_resumes_from_a_checkpoint_as_if_unbroken(tmp_path):
    def make():
        keras.utils.set_random_seed(0)
        with mirrored(2).scope():
            model = compiled(dense(layers.Dropout(0.5)))
            model.optimizer.build(model.trainable_weights)
        return model

    unbroken, resumed = make(), make()
    fit(unbroken, X[:6], Y[:6])
    path = tf.train.Checkpoint(variables=unbroken.variables).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(variables=resumed.variables).restore(path).assert_consumed()
    assert fit(resumed, X[:6], Y[:6])["loss"] == fit(unbroken, X[:6], Y[:6])["loss"]


@pytest.mark.gpu_subset
def test_a_replicas_own_moments_in_fit_are_those_of_a_step_that_runs_on_each_replica():
    def trained(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            inputs = keras.Input((4,))
            twice = layers.BatchNormalization(momentum=0.5, epsilon=0.1)
            model = keras.Model(inputs, layers.Dense(1)(twice(inputs) + twice(2 * inputs)))
            compiled(model)
        x = rows(12, 4) + 10
        return model, fit(model, x, rows(12, 1, seed=1))

    own, logs = trained(mirrored(3, sync_batch_norm=False))
    on_each, expected = trained(mirrored(3, step_written_for="replicas"))
    assert_same_logs(logs, expected)
    assert_same_weights(own, on_each)
    alone, whole = trained(tf.distribute.get_strategy())
    np.testing.assert_allclose(own.get_weights()[2:4], alone.get_weights()[2:4], **CLOSE)
    assert not np.allclose(logs["loss"], whole["loss"], **CLOSE)


@pytest.mark.parametrize("traced", [True, False])
def test_a_custom_loop_keeps_the_statistics_of_all_rows_too(traced):
    strategy = mirrored(2)
    with strategy.scope():
        layer = layers.BatchNormalization(momentum=0.5)
        layer.build(X.shape)
    uneven = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(np.split(X, [3])[context.replica_id_in_sync_group])
    )

    def step():
        return strategy.run(lambda x: layer(x, training=True), (uneven,))

    (tf.function(step) if traced else step)()
    np.testing.assert_allclose(layer.moving_mean, X.mean(0) / 2, **CLOSE)
    np.testing.assert_allclose(layer.moving_variance, (1 + X.var(0)) / 2, **CLOSE)
    assert shared_vars.check_replicas(layer.variables)


def test_a_loaded_model_takes_the_whole_batchs_moments_and_still_saves_as_it_was(tmp_path):
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            layers.Embedding(9, 3, mask_zero=True),
            layers.BatchNormalization(),
            layers.GlobalAveragePooling1D(),
            keras.Sequential([layers.BatchNormalization(), layers.Dense(1)]),
        ]
    )
    model.save(tmp_path / "model.keras")
    tokens = np.array([[1, 2, 0], [3, 0, 0], [4, 5, 6], [7, 8, 0]] * 2 + [[2, 2, 1]], "int32")
    _, many = assert_fit_alike(
        lambda: compiled(keras.saving.load_model(tmp_path / "model.keras")),
        tokens,
        rows(9, 1),
        strategy=mirrored(4),
    )
    assert not many.layers[1].get_config()["synchronized"]
    assert b"shared_vars" not in pickle.dumps(many)
    np.testing.assert_allclose(copy.deepcopy(many)(tokens), many(tokens), **CLOSE)
    many.export(str(tmp_path / "export"), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path / "export"))
    np.testing.assert_allclose(loaded.serve(tokens), many(tokens), **CLOSE)


def test_batch_normalization_under_a_cond_keeps_its_copies_equal():
    class Sometimes(layers.Layer):
        def build(self, shape):
            self.norm = layers.BatchNormalization(momentum=0.5)
            self.norm.build(shape)

        def call(self, x, training=False):
            return tf.cond(tf.size(x) > 0, lambda: self.norm(x, training=training), lambda: x)

    alone, many = twins(lambda: compiled(keras.Sequential([keras.Input((4,)), Sometimes()])))
    for model in (alone, many):
        fit(model, X, X)
    np.testing.assert_allclose(many.get_weights()[2], alone.get_weights()[2], **CLOSE)
    assert shared_vars.check_replicas(many)


def test_state_that_layers_assign():
    def make():
        return compiled(dense(Running("none"), layers.SpectralNormalization(layers.Dense(3))))

    assert_fit_alike(make, X, Y, epochs=1)


def test_each_replica_keeps_the_states_of_a_layer_that_is_built_for_its_rows():
    def make():
        count = 4 // tf.distribute.get_strategy().num_replicas_in_sync
        stateful = layers.SimpleRNN(1, stateful=True)
        return compiled(keras.Sequential([keras.Input(batch_shape=(count, 3, 4)), stateful]))

    x = rows(8, 3, 4)
    models = twins(make, mirrored(2, step_written_for="replicas"))
    outputs = [model.predict(x, batch_size=4, verbose=0) for model in models]
    np.testing.assert_allclose(*outputs, **CLOSE)


def test_half_precision_differs_from_one_device_by_its_rounding():
    def make():
        model = dense(layers.Dense(5, "tanh", dtype="mixed_float16"))
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), 256.0), "mse")
        return model

    alone, many = twins(make)
    np.testing.assert_allclose(fit(many, X, Y)["loss"], fit(alone, X, Y)["loss"], rtol=2e-3)
    for ours, theirs in zip(many.get_weights(), alone.get_weights()):
        np.testing.assert_allclose(ours, theirs, atol=5e-4)


def test_an_exported_model_is_fine_tuned_as_a_layer(tmp_path):
    dense(outputs=3).export(str(tmp_path), verbose=False)

    def make():
        base = layers.TFSMLayer(str(tmp_path))
        return compiled(keras.Sequential([keras.Input((4,)), base, layers.Dense(1)]))

    _, many = assert_fit_alike(make, rows(8, 4), rows(8, 1, seed=1))
    assert len(many.trainable_weights) == 6


def test_masked_pooling_with_an_empty_share_of_unknown_size():
    def make():
        embedding = layers.Embedding(9, 3, mask_zero=True)
        stack = [embedding, layers.GlobalAveragePooling1D(), layers.Dense(1)]
        return compiled(
            keras.Sequential([keras.Input((3,), dtype="int32"), *stack]), steps_per_execution=2
        )

    tokens = np.array([[1, 2, 0], [3, 0, 0], [4, 5, 6]] * 2 + [[7, 8, 0]], "int32")
    assert_fit_alike(make, tokens, rows(7, 1))


def test_a_loop_finds_the_layers_that_keras_builds_unseen():
    class Late(layers.Layer):
        def build(self, shape):
            self.dropout, self.norm = layers.Dropout(0.5, seed=1), layers.BatchNormalization()

        def call(self, x, training=False):
            return self.dropout(self.norm(x, training=training) + 1, training=training)

    class Outer(layers.Layer):
        def __init__(self):
            super().__init__()
            self.late = Late()

        def call(self, x, training=False):
            return self.late(x, training=training)

    strategy = mirrored(2)
    with strategy.scope():
        model = keras.Sequential([keras.Input((64,)), Outer()])

    def step():
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        return model(tf.fill([1, 64], tf.cast(number, tf.float32)), training=True) > 0

    first, second = per_replica(strategy, tf.function(lambda: strategy.run(step))())
    assert first != second
    assert shared_vars.check_replicas(model)
