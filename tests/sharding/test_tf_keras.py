"""tf_keras's models and optimizers, which Hugging Face's TensorFlow models are built on."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from tests.sharding.twins import IDS, ONE_DEVICE, TARGETS, assert_close, fit, sharded
from tests.support import mirrored


class Decaying(tf_keras.optimizers.legacy.Adam):
    """It decays the variables that it picks by name, as Hugging Face's AdamWeightDecay does."""

    def _resource_apply_dense(self, grad, var, apply_state=None):
        if "out/kernel" in var.name:
            var.assign_sub(0.1 * var)
        return super()._resource_apply_dense(grad, var, apply_state)


def make_model(strategy, optimizer, policy="float32", constraint=None, **options):
    tf_keras.utils.set_random_seed(0)
    layers, dtype = tf_keras.layers, tf_keras.mixed_precision.Policy(policy)
    with strategy.scope():
        ids = tf_keras.Input((2,), dtype="int32")
        rows = layers.Flatten()(layers.Embedding(29, 2, name="table", dtype=dtype)(ids))
        out = layers.Dense(17, name="out", dtype=dtype, kernel_constraint=constraint)
        model = tf_keras.Model(ids, out(rows))
        model.compile(optimizer(), "mse", **options)
    return model


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_legacy_optimizer_writes_to_its_variables(run_eagerly):
    def trained(strategy):
        constraint = tf_keras.constraints.MaxNorm(0.3)
        model = make_model(
            strategy, lambda: Decaying(0.01), constraint=constraint, run_eagerly=run_eagerly
        )
        fit(model)
        return model

    ours = trained(mirrored(3))
    assert_close(ours.get_weights(), trained(ONE_DEVICE).get_weights())
    assert shared_vars.check_replicas(ours)


@pytest.mark.parametrize(
    "make", [Decaying, pytest.param(tf_keras.optimizers.legacy.Adagrad, marks=pytest.mark.soak)]
)
def test_a_legacy_optimizer_on_sharded_weights(make):
    def model_under(strategy):
        outside = make(0.01)
        return make_model(strategy, lambda: make(0.01) if make is Decaying else outside)

    ours, alone = model_under(sharded()), model_under(ONE_DEVICE)
    assert_close(fit(ours), fit(alone))
    assert_close(ours.get_weights(), alone.get_weights())
    assert_close(ours.optimizer.get_weights(), alone.optimizer.get_weights())
    assert sum(hasattr(x, "shards") for x in ours.optimizer.weights) >= 2


@pytest.mark.parametrize("shape", [(29, 2), (4, 17), (61,)])
def test_raw_scatters_to_a_sharded_variable(shape):
    def results(strategy, wrap):
        with strategy.scope():
            variable = tf.Variable(tf.ones(shape), trainable=False)

        def step(ids):
            before = variable + 0
            tf.compat.v1.scatter_add(variable, ids, 2.0)
            return before, tf.compat.v1.scatter_mul(variable, ids, tf.gather(variable, ids)) + 0

        return wrap(step)(tf.constant([[3, 0], [shape[0] - 1, 3]]))

    assert_close(results(sharded(), sharded().partition), results(ONE_DEVICE, tf.function))


def test_mixed_precision_on_sharded_weights(tmp_path):
    ours, alone = (
        make_model(x, lambda: tf_keras.optimizers.SGD(0.5, 0.9), "mixed_bfloat16")
        for x in (sharded(), ONE_DEVICE)
    )
    assert [x.name for x in ours.weights] == [x.name for x in alone.weights]
    assert len(ours.weights[1].shards) == 3
    for model in (ours, alone):
        model.fit(IDS, TARGETS, verbose=0)
    for actual, expected in zip(ours.get_weights(), alone.get_weights()):
        np.testing.assert_allclose(actual, expected, atol=2e-3)

    for source, target, name in [(ours, alone, "a"), (ours, alone, "b.h5"), (alone, ours, "c")]:
        source.set_weights([x + 1 for x in source.get_weights()])
        source.save_weights(str(tmp_path / name))
        target.load_weights(str(tmp_path / name))
        assert_close(target.get_weights(), source.get_weights(), 0)
    ours.save(tmp_path / "exported")
    assert_close([tf.saved_model.load(tmp_path / "exported").variables[1]], [ours.weights[1]], 0)
