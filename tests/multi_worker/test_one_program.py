"""An unchanged program gives one process's result on two workers. One cluster runs them all."""

import collections
import contextlib
import functools
import logging.handlers
import os
import socket
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import callbacks

import shared_vars
from shared_vars.workers import model_state
from shared_vars.workers.peers import peers_of
from tests.multi_worker.support import BATCH, assert_close, assert_equal, data, error_of, make_model

Dataset = tf.data.Dataset
X, Y = data(3 * BATCH)
QUIET = {"shuffle": False, "verbose": 0}


def compiled(strategy, dropout=False):
    with strategy.scope():
        model = make_model(0)
        if dropout:
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.3, seed=1), model])
        model.compile(keras.optimizers.SGD(0.05, 0.9), "mse")
    return model


def other_weights(strategy, rank, folder):
    """Before each call, each worker loads weights of its own."""

    def loaded(model):
        model.set_weights(make_model(rank).get_weights())
        return model

    with strategy.scope():
        plain, legacy = make_model(0), make_model(0, tf_keras)
        legacy.compile(tf_keras.optimizers.SGD(0.05), "mse")
    batches = Dataset.from_tensor_slices((X, Y)).batch(BATCH)
    loaded(legacy).fit(batches, verbose=0)
    loss = loaded(compiled(strategy)).evaluate(batches, verbose=0)
    return [loaded(plain).predict(X, verbose=0), loss, *legacy.get_weights()]


def derived_state(strategy, rank, folder):
    """Each worker adapts a layer to rows of its own, within the scope or before it."""
    found = []
    for library, in_scope in [(keras, True), (keras, False), (tf_keras, True)]:
        with strategy.scope() if in_scope else contextlib.nullcontext():
            layer = library.layers.Normalization()
            layer.build(X.shape)
        with strategy.scope():
            model = library.Sequential([library.Input((4,)), layer])
        layer.set_weights([X.mean(0) + 5 * rank, X.var(0), np.array(0)])
        layer.finalize_state()
        found.append(model.predict(X, verbose=0))
    return found


class OwnTable(keras.Layer):
    def __init__(self, words):
        super().__init__(name="own")
        entries = tf.lookup.KeyValueTensorInitializer(words, tf.range(len(words), dtype=tf.int64))
        self.tables = {"words": tf.lookup.StaticVocabularyTable(entries, 1)}

    def call(self, words):
        return self.tables["words"].lookup(words)


def other_constants(strategy, rank, folder):
    words = list("abcdefgh")
    own = words[:: 1 - 2 * rank]

    def predict(layer, rows):
        with strategy.scope():
            model = keras.Sequential([layer])
        return model.predict(Dataset.from_tensors(rows), verbose=0).tolist()

    layers = keras.layers
    unequal = [
        (layers.StringLookup(vocabulary=own, name="lookup"), words),
        (layers.TextVectorization(vocabulary=own, name="text"), words),
        (OwnTable(own), words),
        (layers.Discretization([0.0, 1.0 + rank], name="bins"), X),
    ]
    errors = {layer.name: error_of(functools.partial(predict, layer, x)) for layer, x in unequal}
    return errors, predict(layers.StringLookup(vocabulary=words), words)


class Board(callbacks.TensorBoard):
    """Keras's own summaries need the tensorboard package, which TensorFlow no longer brings."""

    def on_epoch_end(self, epoch, logs=None):
        with self._train_writer.as_default():
            tf.summary.write("loss", logs["loss"], epoch)


def files(strategy, rank, folder):
    model, found = compiled(strategy), {}
    for name, place in {"shared": folder.parent / "shared", "own": folder / "own"}.items():
        place.mkdir(parents=True, exist_ok=True)
        writing = [
            callbacks.ModelCheckpoint(place / "{epoch}/model.keras"),
            callbacks.ModelCheckpoint(place / "a.weights.h5", save_weights_only=True, save_freq=1),
            callbacks.CSVLogger(place / "log.csv", append=True),
            callbacks.BackupAndRestore(place / "backup"),
            Board(place / "board", write_graph=False),
            *[callbacks.CSVLogger(place / f"of_{rank}.csv")] * rank,
        ]
        if name == "own":
            writing = callbacks.CallbackList(writing, add_history=True, model=model)
        model.fit(X, Y, BATCH, 2, 0, writing, shuffle=False)
        saved = make_model(1)
        saved.load_weights(place / "a.weights.h5")
        paths = (path.relative_to(place) for path in place.rglob("*") if path.is_file())
        found[name] = {
            "paths": sorted(str(path).partition(".out.")[0] for path in paths),
            "lines": len((place / "log.csv").read_text().splitlines()),
            "weights": (saved.get_weights(), model.get_weights()),
        }
    return found


def on_step(model, number, action):
    def after(batch, logs):
        if model.optimizer.iterations.numpy() == number:
            action()

    return callbacks.LambdaCallback(on_train_batch_end=after)


def stops(strategy, rank, folder):
    model = compiled(strategy)

    def stop(*_):
        model.stop_training = rank == strategy.num_replicas_in_sync - 1

    counts = []
    for callback in (on_step(model, 2, stop), callbacks.LambdaCallback(on_epoch_end=stop)):
        model.fit(X, Y, BATCH, epochs=3, callbacks=[callback], **QUIET)
        counts.append(int(model.optimizer.iterations.numpy()))
    return counts


def only_the_chief_has_a_backup(strategy, rank, folder):
    def fit(epochs):
        model = compiled(strategy)
        backup = callbacks.BackupAndRestore(folder / "kept", delete_checkpoint=rank > 0)
        history = model.fit(X, Y, BATCH, epochs, callbacks=[backup], **QUIET)
        return [history.epoch, *model.get_weights()]

    fit(2)
    return fit(3)


def collectives_to_start(strategy, rank, folder):
    """For few and for many variables: the collectives that make them, and that start a fit."""
    counts = []

    def counted(call):
        ops = collections.Counter()

        def count(frame, event, _):
            if event == "call" and frame.f_code.co_filename.endswith("gen_collective_ops.py"):
                ops[frame.f_code.co_name] += not frame.f_code.co_name.endswith("fallback")

        sys.setprofile(count)
        try:
            return call(), sum(ops.values())
        finally:
            sys.setprofile(None)

    def build(depth):
        with strategy.scope():
            model = keras.Sequential([keras.Input((1,)), *map(keras.layers.Dense, [1] * depth)])
            model.compile("adam", "mse")
        return model

    for depth in (10, 30):
        model, making = counted(functools.partial(build, depth))
        for variable in model.weights:
            variable.assign(np.full(variable.shape, 7.0 + rank))
        take = functools.partial(model_state.take_chiefs, peers_of(strategy), model)
        counts.append((making, counted(take)[1], {w.item() for w in model.get_weights()}))
    return counts


def interfaces(strategy, rank, folder):
    port = int(strategy.cluster_resolver.cluster_spec().task_address("worker", rank).split(":")[1])
    found = []
    for path in Path("/proc/self/fd").glob("*"):
        if path.is_socket():
            with socket.socket(fileno=os.dup(int(path.name))) as own:
                listens = own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and own.getsockname()[1] == port:
                    found.append(own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
    return found


def stuck_on_input(strategy, rank, folder):
    """It ends the cluster, so it comes last."""
    log = logging.handlers.BufferingHandler(10)
    logging.getLogger("shared_vars").addHandler(log)

    def batches():
        yield 1.0
        while rank == 1 and not (folder.parent / "gave up").exists():
            time.sleep(0.1)
        yield 2.0

    source = batches()

    @tf.function(autograph=False)
    def step():
        value = tf.py_function(lambda: next(source), [], tf.float32)
        return strategy.reduce("SUM", strategy.run(lambda: tf.reshape(value, [])), None)

    step()
    shared_vars.MultiWorkerMirroredStrategy(timeout=2, give_up_after=4)
    error = error_of(step)
    (folder.parent / "gave up").touch()
    return [record.getMessage() for record in log.buffer], error


PROGRAMS = [
    *(files, stops, only_the_chief_has_a_backup),
    *(other_weights, derived_state, other_constants),
    *(collectives_to_start, interfaces, stuck_on_input),
]


def worker(rank, folder):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    own = Path(folder, f"disk_{rank}")
    return {program.__name__: program(strategy, rank, own) for program in PROGRAMS}


@pytest.fixture(scope="module")
def results(run_cluster, tmp_path_factory):
    first, second = run_cluster(worker, folder=str(tmp_path_factory.mktemp("disks")))
    return {name: (first[name], second[name]) for name in first}


def test_evaluate_predict_and_tf_keras_start_from_the_chiefs_weights(results):
    expected = other_weights(tf.distribute.get_strategy(), 0, None)
    for found in results["other_weights"]:
        assert_close(found, expected)


def test_layers_derive_their_state_from_the_chiefs_weights(results):
    for found in results["derived_state"]:
        assert_close(found, [(X - X.mean(0)) / X.std(0)] * 3)


def test_tables_and_statistics_that_differ_are_refused_by_their_layers_name(results):
    for errors, afterwards in results["other_constants"]:
        for name, (kind, message) in errors.items():
            assert kind == "ValueError"
            assert f"Layer '{name}' has another" in message
            assert "on worker 1 than on worker 0" in message
        assert afterwards == list(range(1, 9))


@pytest.mark.parametrize("place", ["shared", "own"])
def test_each_folder_gets_each_file_once(results, place):
    for rank, found in enumerate(result[place] for result in results["files"]):
        paths = ["1/model.keras", "2/model.keras", "a.weights.h5", "board/train/events", "log.csv"]
        assert found["paths"] == paths + ["of_1.csv"] * (place == "shared" or rank == 1)
        assert found["lines"] == 3
        assert_equal(*found["weights"])


def test_one_workers_stop_ends_fit_on_all_after_the_same_step(results):
    assert results["stops"] == ([3, 6], [3, 6])


def test_all_start_from_the_chiefs_backup(results):
    model = compiled(tf.distribute.get_strategy())
    model.fit(X, Y, BATCH, 3, **QUIET)
    for result in results["only_the_chief_has_a_backup"]:
        assert_close(result, [[2], *model.get_weights()])


def test_start_up_takes_a_fixed_number_of_collectives(results):
    # Two gathers of digests and a broadcast, beside two gathers of descriptions or one of tables.
    assert results["collectives_to_start"] == ([(5, 4, {7.0})] * 2,) * 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds a socket to an interface")
def test_a_cluster_on_one_machine_listens_only_there(results):
    for found in results["interfaces"]:
        assert set(found) == {b"lo\0"}


def test_a_stuck_worker_is_named_in_a_warning_and_then_an_error(results):
    (warnings, error), (own_warnings, own_error) = results["stuck_on_input"]
    assert [text.partition(",")[0] for text in warnings] == ["worker 0 has waited 2 s for worker 1"]
    assert own_warnings == []
    for kind, message in (error, own_error):
        assert kind == "UnavailableError"
        assert "worker 0 has waited 4 s for worker 1, which may be stuck" in message
