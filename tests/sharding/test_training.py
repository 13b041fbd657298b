"""Steps with sharded variables give one device's results."""

import keras
import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras

import shared_vars
from benchmarks.sharding import bytes_moved
from shared_vars.optimizers import reasons
from shared_vars.partition.rules import tensor_parallel
from shared_vars.variables.sharded import SplitVariable
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.sharding import twins
from tests.sharding.twins import IDS, ONE_DEVICE, TARGETS, assert_close, make_model, sharded, state
from tests.support import mirrored


def assert_fits_alike(make, strategy=None, tolerance=1e-4):
    ours, alone = make(strategy or sharded()), make(ONE_DEVICE)
    assert_close(twins.fit(ours), twins.fit(alone), tolerance)
    assert_close(state(ours), state(alone), tolerance)
    return ours, alone


@pytest.mark.gpu_subset
def test_fit_with_a_penalty_and_a_constraint():
    options = {
        "kernel_regularizer": keras.regularizers.L1L2(0.01, 0.01),
        "kernel_constraint": keras.constraints.MaxNorm(0.5, 1),
    }
    ours, alone = assert_fits_alike(lambda on: make_model(on, keras.optimizers.Adam, **options))
    assert_close([ours(IDS), ours.predict(IDS, verbose=0)], [alone(IDS)] * 2)
    assert shared_vars.check_replicas(ours)


def test_fit_on_the_ordinary_path():
    class Own(keras.optimizers.Adagrad):
        pass

    assert_fits_alike(lambda on: make_model(on, lambda: Own(0.1)))


def test_mixed_precision():
    make = lambda on: make_model(on, lambda: keras.optimizers.SGD(0.1), "mixed_float16")  # noqa: E731
    assert_fits_alike(make, tolerance=0.02)


def test_a_tied_table_around_a_loop():
    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = keras.layers.Embedding(29, 4)
            self.recurrent = keras.layers.LSTM(4, use_cudnn=False)

        def call(self, ids):
            hidden = self.recurrent(self.table(ids))
            return tf.matmul(hidden, self.table.embeddings, transpose_b=True)[:, :17]

    def make(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = Tied()
            model.compile(keras.optimizers.SGD(10.0), "mse", jit_compile=False)
            model(IDS)
        return model

    assert len(shared_vars.packing_report(assert_fits_alike(make)[0]).sharded) == 3


def test_a_partitioned_function_reads_and_writes_in_order():
    def results(strategy, wrap):
        with strategy.scope():
            table = tf.Variable(np.arange(58, dtype="f").reshape(29, 2))

        def step(ids):
            before = tf.convert_to_tensor(table)
            table.assign_add(tf.ones([29, 2]) * tf.reduce_sum(tf.gather(table, ids)))
            for _ in tf.range(2):
                table.assign(table * 2 + tf.reduce_max(table))
            return tf.nn.embedding_lookup(before, ids), before + table, tf.gather(table, ids)

        return [*wrap(step)(tf.constant(IDS)), table.numpy()]

    assert_close(results(sharded(), sharded().partition), results(ONE_DEVICE, tf.function))


def test_a_nested_function_serves_a_partitioned_step_and_other_callers():
    def results(strategy, wrap):
        with strategy.scope():
            table = tf.Variable(np.arange(58, dtype="f").reshape(29, 2))
        look_up = tf.function(lambda ids: tf.gather(table, ids))
        double = tf.function(lambda: table.assign(table * 2)[0])

        def step(ids):
            table.assign_add(tf.ones([29, 2]) * tf.reduce_sum(look_up(ids)))
            before, rows = table + 0.0, look_up(ids)
            return before, rows, double(), table + 0.0

        return [*wrap(step)(tf.constant(IDS)), look_up(tf.constant(IDS)), double()]

    assert_close(results(sharded(), sharded().partition), results(ONE_DEVICE, tf.function))


def keras_loop():
    model = make_model(tf.distribute.get_strategy())
    return model, keras.optimizers.Adam(0.1).apply


def tf_keras_loop():
    seeded = lambda: tf_keras.initializers.RandomNormal(seed=1)  # noqa: E731
    layers = [tf_keras.layers.Embedding(29, 2, seeded(), input_length=2), tf_keras.layers.Flatten()]
    model = tf_keras.Sequential([*layers, tf_keras.layers.Dense(17, kernel_initializer=seeded())])
    optimizer = tf_keras.optimizers.Adam(0.1, jit_compile=False)
    return model, lambda gradients, weights: optimizer.apply_gradients(zip(gradients, weights))


def sonnet_loop():
    table = snt.Embed(existing_vocab=np.linspace(-1, 1, 58, dtype="f").reshape(29, 2))
    model = snt.Sequential([table, snt.Flatten(), snt.Linear(17, w_init=snt.initializers.Ones())])

    def apply(gradients, weights):
        dense = list(map(tf.convert_to_tensor, gradients))
        for weight, total in zip(
            weights, tf.distribute.get_replica_context().all_reduce("SUM", dense)
        ):
            weight.assign_sub(0.1 * total)

    return model, apply


@pytest.mark.parametrize("make", [keras_loop, tf_keras_loop, sonnet_loop])
def test_a_loop_around_run(make):
    def trained(strategy):
        with strategy.scope():
            model, apply = make()

        def replica():
            context = tf.distribute.get_replica_context()
            own = slice(context.replica_id_in_sync_group, None, context.num_replicas_in_sync)
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(
                    (model(tf.constant(IDS)[own]) - tf.constant(TARGETS)[own]) ** 2 / 8
                )
            apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        step = tf.function(lambda: strategy.run(replica), autograph=False)
        step(), step()
        return model.trainable_variables

    ours = trained(sharded())
    assert any(isinstance(getattr(x, "_value", x), SplitVariable) for x in ours)
    assert_close([x.numpy() for x in ours], [x.numpy() for x in trained(ONE_DEVICE)])


def test_a_lookup_moves_only_its_rows():
    with sharded().scope():
        layers = [keras.layers.Embedding(30_000, 17), keras.layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
        model.compile("adam", "mse", jit_compile=False)
    rows = IDS.size * 17 * 4
    assert rows / 2 < bytes_moved(model, IDS * 1000, TARGETS)[0].sum() < 3 * rows


def test_fit_updates_very_large_mirrored_variables_in_parts(monkeypatch):
    monkeypatch.setattr(reasons, "share_memory", lambda devices: False)

    def optimizer():
        return shared_vars.packed(keras.optimizers.Adagrad(0.1), max_variable_bytes=100)

    ours, _ = assert_fits_alike(lambda on: make_model(on, optimizer), mirrored(3))
    assert set(shared_vars.packing_report(ours).owners) == {"out/bias"}
    assert shared_vars.check_replicas(ours)


def fit_on_a_worker(rank):
    shared_vars.variables.sharding.SMALLEST_BYTES = 200
    tensor_parallel.LEAST_SAVING = 0
    strategy = shared_vars.MultiWorkerMirroredStrategy(timeout=100, shard=True)
    with strategy.scope():
        from_chief = tf.Variable(tf.fill([60], float(rank)))
    model = make_model(strategy, keras.optimizers.Adam)
    twins.fit(model)
    exchanges = [x for run in strategy.tracing_report().runs for x in run.exchanges]
    assert {"result from shards", "weight gather"} <= {x.kind for x in exchanges}
    return len(from_chief.shards), from_chief.numpy().max(), state(model)


def test_two_workers_with_two_parts_each(run_cluster):  # noqa: F811
    alone = make_model(ONE_DEVICE, keras.optimizers.Adam)
    twins.fit(alone)
    for parts, first_value, found in run_cluster(fit_on_a_worker, replicas=2):
        assert (parts, first_value) == (2, 0)
        assert_close(found, state(alone))
