"""The mixin on another strategy, and Sonnet's replicator."""

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf

import shared_vars
from tests.support import devices, executed, multiplier, per_replica

CentralStorage = tf.distribute.experimental.CentralStorageStrategy


class Central(shared_vars.StrategyMixin, CentralStorage):
    pass


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_central_storage_shares_the_right_variables(traced):
    strategy, heads = Central(devices()), {}
    with strategy.scope():
        trunk = multiplier(snt, 7.0)

    def step():
        replica = tf.distribute.get_replica_context()._replica_id
        features = trunk(tf.ones([1, 1]))
        return heads.setdefault(replica, multiplier(snt, 3.0))(features)[0, 0]

    assert per_replica(strategy, strategy.run(tf.function(step) if traced else step)) == [21.0] * 2
    assert "2 shared, 2 unclaimed" in strategy.sharing_report()


def test_central_storage_is_merged():
    strategy = Central(devices(), parameter_device="CPU:0", merge="all")
    with strategy.scope():
        a, b = tf.Variable(2.0), tf.Variable(3.0)
    step = tf.function(lambda: strategy.run(lambda: a * b))
    ops = executed(step)
    assert (ops["_VarHandlesOp"], ops["_ReadVariablesOp"], ops["ReadVariableOp"]) == (1, 1, 0)
    assert per_replica(strategy, step()) == [6.0, 6.0]


def test_misuse_of_the_mixin():
    with pytest.raises(TypeError, match="must list StrategyMixin before CentralStorageStrategy"):
        type("Backwards", (CentralStorage, shared_vars.StrategyMixin), {})
    with pytest.raises(TypeError, match="must be combined"):
        shared_vars.StrategyMixin()


@pytest.mark.parametrize("given_to_run", [False, True], ids=["around run", "given to run"])
def test_a_lazy_sonnet_model_trains_from_its_first_traced_step(given_to_run):
    x = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")

    def learner():
        model = snt.nets.MLP([4, 1], w_init=snt.initializers.Constant(0.3), activation=tf.tanh)
        optimizer = snt.optimizers.Adam(0.05)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - x[:, :1]) ** 2)
            gradients = tape.gradient(loss, model.trainable_variables)
            gradients = tf.distribute.get_replica_context().all_reduce("MEAN", gradients)
            optimizer.apply(gradients, model.trainable_variables)

        return model, step

    alone, step = learner()
    for _ in range(3):
        step(x)

    strategy = shared_vars.sonnet.Replicator(devices())
    with strategy.scope():
        model, step = learner()
    halves = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(np.split(x, 2)[replica.replica_id_in_sync_group])
    )
    traced = tf.function(step if given_to_run else lambda x: strategy.run(step, (x,)))

    def train():
        return strategy.run(traced, (halves,)) if given_to_run else traced(halves)

    train()
    train()
    assert executed(train)["_VarHandlesOp"] == 2
    for ours, expected in zip(model.variables, alone.variables):
        np.testing.assert_allclose(per_replica(strategy, ours), [expected] * 2, atol=1e-5)
