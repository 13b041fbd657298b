"""Partitioned steps on several workers: one process's results, in one exchange each."""

import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context, execute

import shared_vars
from shared_vars._tf.called_names import names_in
from shared_vars.input import read_ahead
from shared_vars.workers.peers import Peers
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.multi_worker.support import assert_close, data, error_of, make_model
from tests.partition import catalogue

ALONE = tf.distribute.get_strategy()
X, Y = data(40)
QUIET = {"shuffle": False, "verbose": 0}
MODELS = ("two_towers", "adversarial", "ragged_and_sparse")


def compiled(strategy, **options):
    with strategy.scope():
        model = make_model(0)
        model.compile(keras.optimizers.SGD(0.05, 0.9), "mse", metrics=["mae"], **options)
    return model


def rows_of(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y))


def runs_out_early(strategy, rank):
    """In the last two steps only the chief has rows, and then only its first replica."""
    model = compiled(strategy, steps_per_execution=2)
    if strategy is ALONE:
        order = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 10, 11, 12, 13]
        sizes = np.split(np.array(order), [8, 12])
        batches = tf.data.Dataset.from_generator(
            lambda: ((X[at], Y[at]) for at in sizes),
            output_signature=(tf.TensorSpec([None, 4]), tf.TensorSpec([None, 1])),
        )
    else:
        own = [4, 5, 6, 7] if rank else [0, 1, 2, 3, *range(8, 14)]
        batches = strategy.distribute_datasets_from_function(
            lambda _: rows_of(X[own], Y[own]).batch(2)
        )
    return [*model.fit(batches, **QUIET).history.values(), *model.get_weights()]


def whole_batches(strategy, rank):
    """Workers that pass one batch share it. Those that pass their own train on all together."""
    model = compiled(strategy)
    own = slice(0, 8) if strategy is ALONE else slice(5, 8) if rank else slice(0, 5)
    logs = [model.train_on_batch(X[:7], Y[:7]), model.train_on_batch(X[own], Y[own])]
    return [*logs, model.predict_on_batch(X[own]), model.predict(X[:19], 8, verbose=0)]


def any_dtype(strategy, rank):
    def step(words, numbers):
        ordered = tf.sort(numbers)
        parts = ordered, tf.reduce_max(numbers), tf.reduce_sum(numbers), numbers > 0
        return tf.reverse(words, [0]), *parts

    step = tf.function(step) if strategy is ALONE else strategy.partition(step)
    arguments = tf.constant([b"\xff\0a", b"", b"ccc"]), tf.constant([2**60 + 1, -7, -(2**40)])
    return [[x.numpy().tolist() for x in call(*arguments)] for call in (step, tf.function(step))]


def stops(strategy, rank, ranks):
    model = compiled(strategy)

    def stop(batch, logs):
        model.stop_training |= batch == 1 and rank in ranks

    model.fit(
        X,
        Y,
        8,
        epochs=2,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=stop)],
        **QUIET,
    )
    return int(model.optimizer.iterations)


def everything(rank):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    found = {fn.__name__: fn(strategy, rank) for fn in (runs_out_early, whole_batches, any_dtype)}
    found["stops"] = [stops(strategy, rank, ranks) for ranks in ([0, 1], [1])]
    draw = strategy.partition(lambda x: tf.random.uniform([]) + tf.random.uniform(tf.shape(x)))
    found["draws"] = draw(X[:8]).numpy()
    found["exchanges"] = exchanges_in_a_step(strategy)
    other = strategy.partition(tf.reduce_sum if rank else tf.reduce_max)
    found["other step"] = error_of(lambda: other(X))
    return found


@pytest.fixture(scope="module")
def workers(run_cluster):  # noqa: F811
    return run_cluster(everything, replicas=2)


def outcomes(rank):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    return [catalogue.outcome(name, strategy) for name in MODELS]


def test_catalogue(run_cluster):  # noqa: F811
    for name, *found in zip(MODELS, *run_cluster(outcomes)):
        expected = catalogue.outcome(name, ALONE)
        for outcome in found:
            catalogue.assert_alike(name, outcome, expected)


@pytest.mark.parametrize("program", [runs_out_early, whole_batches])
def test_one_process_results(workers, program):
    expected = program(ALONE, 0)
    for found in workers:
        assert_close(found[program.__name__], expected)


def test_integers_booleans_and_strings_cross_exactly(workers):
    assert [found["any_dtype"] for found in workers] == [any_dtype(ALONE, 0)] * 2


def test_all_stop_after_the_same_step(workers):
    """A stop that only one worker asks for goes with the next step's gradients."""
    assert [found["stops"] for found in workers] == [[2, 3]] * 2


def test_workers_agree_on_unseeded_draws(workers):
    np.testing.assert_array_equal(workers[0]["draws"], workers[1]["draws"])
    assert len(np.unique(workers[0]["draws"])) > 24


def test_workers_in_different_steps_get_an_error(workers):
    for found in workers:
        assert "Worker 1 is running another step" in found["other step"][1]


@functools.cache
def _collectives_in(name):
    """How many collectives a function has, at any depth. A cond counts as its cheaper branch.

    A trace for any number of rows has conds that lend a row to a worker that has none.
    """
    if not context.context().has_function(name):
        return int(name.startswith("Collective"))
    return sum(
        min(_collectives_in(node.attr[x].func.name) for x in ("then_branch", "else_branch"))
        if node.op == "If"
        else sum(map(_collectives_in, names_in(node)))
        for node in context.get_function_def(name).node_def
    )


@contextlib.contextmanager
def _counting():
    counts, run, exchange = [], execute.quick_execute, Peers.exchange

    def counted_run(name, /, *args, **kwargs):
        counts.append(_collectives_in(name.decode() if isinstance(name, bytes) else name))
        return run(name, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execute, "execute", counted_run)
        patch.setattr(Peers, "exchange", lambda *a, **k: counts.append(1) or exchange(*a, **k))
        patch.setattr(read_ahead, "_PATIENCE", 60)  # So a busy machine changes nothing.
        yield counts


def exchanges_in_a_step(strategy):
    """For each method, the collectives that one more step adds, and the bytes of its sums."""
    model, rows, found = compiled(strategy), strategy.num_replicas_in_sync * 2, {}
    for method in ("fit", "evaluate", "predict"):
        totals = []
        for steps in (1, 2, 4):  # The first call traces.
            arrays = data(steps * rows)[: 1 if method == "predict" else 2]
            with _counting() as counts:
                getattr(model, method)(*arrays, batch_size=rows, verbose=0)
            totals.append(sum(counts))
        sent = strategy.tracing_report().runs[-1].exchanges
        found[method] = (totals[2] - totals[1]) / 2, sum(x.bytes for x in sent if x.kind == "sum")
    return found


def test_a_step_is_one_exchange(workers):
    for found in workers:
        assert [count for count, _ in found["exchanges"].values()] == [1, 1, 1]


def exchanges(rank):
    return exchanges_in_a_step(shared_vars.MultiWorkerMirroredStrategy())


@pytest.mark.soak
@pytest.mark.parametrize("size", [4, 8])
def test_more_workers_add_neither_exchanges_nor_bytes(run_cluster, workers, size):  # noqa: F811
    assert run_cluster(exchanges, size=size) == [workers[0]["exchanges"]] * size
