"""Two workers reach the weights of one process."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from shared_vars import packed
from shared_vars.callbacks import CheckReplicas
from tests.multi_worker.support import BATCH, Job, assert_close, assert_equal, data, make_model
from tests.support import executed

STEPS = range(6)


def custom_loop(strategy, rank):
    return Job(strategy, rank).train(STEPS)


def packed_optimizer(strategy, rank):
    job = Job(strategy, rank, packed if strategy.num_replicas_in_sync > 1 else lambda plain: plain)
    job.train(STEPS)
    assert shared_vars.check_replicas([job.model, job.optimizer])
    return [variable.numpy() for variable in [*job.model.weights, *job.optimizer.variables]]


def one_worker_retraces(strategy, rank):
    job = Job(strategy, rank)
    for step in STEPS:
        if (rank, step) in [(1, 2), (0, 4)]:
            job.retrace()
        job.train([step])
    return job.model.get_weights()


def steps_in_a_traced_loop(strategy, rank):
    job = Job(strategy, rank)
    x, y = map(tf.constant, data(BATCH))

    @tf.function
    def loop():
        for step in tf.range(6):
            if step != 3:
                job.step(x, y)

    loop()
    return job.model.get_weights()


def built_in_the_first_traced_step(strategy, rank):
    made = []

    def replica():
        if not made:
            made.append(tf.Variable(lambda: tf.fill([2], 1.0 + rank), name="callable"))
            made.append(tf.Variable(tf.constant([2.0 + rank]), name="tensor"))
            made.append(tf.Variable(lambda: tf.fill([2], 3 + rank), name="int32"))
        return made[0] * made[1]

    step = tf.function(lambda: strategy.run(replica), autograph=False)
    return [step().numpy(), *(variable.numpy() for variable in made)]


def built_in_an_eager_run(strategy, rank):
    return [strategy.run(lambda: tf.Variable(5.0 + rank)).numpy()]


def initial_values_of_every_kind(strategy, rank):
    dtypes = [tf.bool, tf.uint8, tf.int32, tf.uint32, tf.int64]
    dtypes += [tf.float16, tf.bfloat16, tf.float64, tf.complex64]
    with strategy.scope():
        made = [
            tf.Variable(tf.cast(tf.fill(tf.constant(shape, tf.int32), 1 - rank), dtype))
            for dtype in dtypes
            for shape in ([], [0], [3, 2])
        ]
    assert [variable.dtype for variable in made[::3]] == dtypes
    assert shared_vars.check_replicas(made)
    return [variable.numpy().astype("complex128") for variable in made]


def fit(strategy, rank, library, x, y, **options):
    with strategy.scope():
        model = make_model(rank, library)
        model.compile(library.optimizers.Adam(0.05), "mse", metrics=["mae"])
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH)
    history = model.fit(batches, epochs=2, shuffle=False, verbose=0, **options).history
    return [*model.get_weights(), history["mae"], model.evaluate(batches, verbose=0)]


def keras_fit(strategy, rank):
    return fit(strategy, rank, keras, *data(3 * BATCH), callbacks=[CheckReplicas(2)])


def keras_fit_on_arrays_of_bytes(strategy, rank):
    x, y = data(2 * BATCH)
    x = np.abs(x * 2).astype("uint8")
    with strategy.scope():
        model = make_model(rank)
        model.compile("sgd", "mse")
    model.fit(x, y, BATCH, shuffle=False, verbose=0)
    return [*model.get_weights(), model.predict(x, BATCH, verbose=0)]


def tf_keras_fit(strategy, rank):
    return fit(strategy, rank, tf_keras, *data(3 * BATCH))


PROGRAMS = [
    custom_loop,
    packed_optimizer,
    one_worker_retraces,
    steps_in_a_traced_loop,
    built_in_the_first_traced_step,
    built_in_an_eager_run,
    initial_values_of_every_kind,
    keras_fit,
    keras_fit_on_arrays_of_bytes,
    tf_keras_fit,
]


def worker(rank):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    results = {program.__name__: program(strategy, rank) for program in PROGRAMS}
    nest = strategy.experimental_distribute_values_from_function(
        lambda _: {"rows": tf.constant([1.0, 2.0]) + rank, "flag": tf.constant([True])}
    )
    reduced = strategy.reduce("SUM", nest, axis=0)
    results["nest"] = {key: value.numpy() for key, value in reduced.items()}
    for merge in ("all", "off"):
        job = Job(shared_vars.MultiWorkerMirroredStrategy(merge=merge), rank)
        results[merge] = job.train(STEPS)
        results[merge, "ops"] = set(executed(lambda job=job: job.train([0])))
    return results


def stock_worker(rank):
    return custom_loop(tf.distribute.MultiWorkerMirroredStrategy(), rank)


@pytest.fixture(scope="module")
def results(run_cluster):
    return run_cluster(worker)


@pytest.mark.parametrize("program", PROGRAMS)
def test_two_workers_reach_the_weights_of_one_process(results, program):
    first, second = (result[program.__name__] for result in results)
    assert_equal(first, second)
    assert_close(first, program(tf.distribute.get_strategy(), 0))


def test_every_merge_mode_gives_the_bits_of_tensorflows_class(results, run_cluster):
    stock, _ = run_cluster(stock_worker)
    for key in ("custom_loop", "all", "off"):
        assert_equal(results[1][key], stock)


def late_to_a_second_strategy(rank, late):
    first = shared_vars.MultiWorkerMirroredStrategy(timeout=20)
    with first.scope():
        old = tf.Variable(1.0 + rank)
    if rank == late:
        time.sleep(1)  # By now the other waits for this worker, in the second strategy.
    second = shared_vars.MultiWorkerMirroredStrategy(timeout=20)
    with second.scope():
        new = tf.Variable(5.0 + rank)
    pairs = (first, old), (second, new)
    return [float(s.reduce("SUM", s.run(lambda v=v: v * 1), None)) for s, v in pairs]


@pytest.mark.parametrize("late", [0, 1])
def test_a_second_strategy_joins_the_running_cluster(run_cluster, late):
    assert run_cluster(late_to_a_second_strategy, late=late) == [[2.0, 10.0]] * 2


def test_steps_take_the_merged_path(results):
    for result in results:
        assert {"_VarHandlesOp", "_ReadVariablesOp"} <= result["all", "ops"]
        assert "CollectiveReduceV2" in result["off", "ops"]
        assert not {"_VarHandlesOp", "_ReadVariablesOp"} & result["off", "ops"]


def test_reduce_takes_a_nest(results):
    assert [result["nest"] for result in results] == [{"rows": 8.0, "flag": 2}] * 2
