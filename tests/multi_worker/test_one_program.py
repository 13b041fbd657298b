"""An unchanged program gives one process's result on two workers. One cluster runs them all."""

import collections
import functools
import gc
import itertools
import logging.handlers
import os
import signal
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import callbacks

import shared_vars
from shared_vars.workers import coordination, relay, state
from shared_vars.workers.peers import peers_of
from tests.multi_worker.support import BATCH, assert_close, assert_equal, data, error_of, make_model
from tests.support import per_replica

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


def write_files(folder, *counts):
    folder.mkdir(parents=True)
    paths = [str(folder / f"part{i}.txt") for i in range(len(counts))]
    for path, rows in zip(paths, np.split(np.arange(sum(counts)), np.cumsum(counts))):
        Path(path).write_text("".join(f"{row}\n" for row in rows))
    return paths


def lines(files):
    return tf.data.TextLineDataset(files).map(tf.strings.to_number)


def rows_taken(strategy, rank, folder):
    """This worker's rows in two passes over each dataset of the numbers below 24."""
    write_files(folder / "single", *[1] * 24)
    three = write_files(folder / "three", 8, 8, 8)
    shared = peers_of(strategy).exchange("paths", three, "sharing paths")[0]
    spec = tf.TensorSpec([], tf.int64)
    datasets = {
        "shuffle": Dataset.range(24).shuffle(24),
        "seeded by rank": Dataset.range(24).shuffle(24, seed=rank),
        "list_files": Dataset.list_files(str(folder / "single/*")).map(
            lambda path: tf.strings.to_number(tf.strings.strip(tf.io.read_file(path)))
        ),
        "whole files": lines(Dataset.list_files(three)).shuffle(24),
        "one file": lines(write_files(folder / "one", 24)).shuffle(24),
        "taken from files": lines(write_files(folder / "long", 20, 20)).take(24).shuffle(24),
        "generator": Dataset.from_generator(lambda: range(24), output_signature=spec).shuffle(24),
        "own order": Dataset.from_generator(
            lambda: np.random.default_rng().permutation(24), output_signature=spec
        ),
        "own arrays": Dataset.from_tensor_slices(np.roll(np.arange(24), rank)).shuffle(24),
        "own file order": lines(shared[:: 1 - 2 * rank]).shuffle(24),
    }
    taken = {}
    for name, dataset in datasets.items():
        batches = strategy.experimental_distribute_dataset(dataset.batch(BATCH))
        taken[name] = [
            [int(row) for batch in batches for row in per_replica(strategy, batch)[0]]
            for _ in range(2)
        ]
    return taken


def other_data(strategy, rank, folder):
    def error(rows):
        batches = Dataset.from_tensor_slices(rows).batch(BATCH)
        return error_of(lambda: strategy.experimental_distribute_dataset(batches))

    return error(X[rank::2]), error(X[rank:])


def own_batches(rank):
    """They differ between workers in number, shapes and values. A batch is over 4 MiB."""
    for at in range(2 + rank):
        yield {
            "wide": np.full((2, 600_000), at + rank, "float32"),
            "ragged": tf.ragged.constant([[b"a\0"] * (1 + rank), [b"b"] * at], tf.string),
        }


def chiefs_batches(strategy, rank, folder):
    def shares(batches):
        return [strategy.experimental_local_results(batch)[0] for batch in batches]

    def numbers(batches):
        return np.concatenate(shares(batches)).tolist()

    distribute, found = strategy.experimental_distribute_dataset, {}
    spec = {"wide": tf.TensorSpec([2, None]), "ragged": tf.RaggedTensorSpec([2, None], tf.string)}
    mixed = Dataset.from_generator(lambda: own_batches(rank), output_signature=spec)
    mixed = mixed.map(lambda batch: {**batch, "nothing": None})
    found["mixed"] = [
        (np.unique(share["wide"]).tolist(), share["wide"].shape[1], share["ragged"].to_list())
        for share in shares(distribute(mixed))
    ]

    def counting(start, stop):
        spec = tf.TensorSpec([], tf.int64)
        rows = Dataset.from_generator(lambda: range(start, stop), output_signature=spec)
        return distribute(rows.batch(2))

    closed, close = [], relay.Relay.close
    watch_posts = mock.patch.object(coordination, "post", wraps=coordination.post)
    watch_ends = mock.patch.object(relay.Relay, "close", lambda self: closed.append(close(self)))
    with watch_posts as post, watch_ends:
        found["alike"] = numbers(counting(0, 6))
        found["sent if alike"] = [call for call in post.call_args_list if "pieces" in call.args[0]]
        found["longer"] = numbers(counting(0, 6 - 4 * rank))
        endless = counting(100 * rank, 10**6)
        found["dropped"] = [numbers(itertools.islice(endless, n)) for n in (1, 3, 2)]
        while len(closed) < 5:
            gc.collect()
            time.sleep(0.01)
    posted = [call.args[0] for call in post.call_args_list]
    keys = set().union(*peers_of(strategy).exchange("closed", posted, "closing"))
    found["left in the store"] = [x for x in keys if rank == 0 and not coordination.post(x, "free")]

    first = tf.function(lambda: shares([next(iter(endless))]), autograph=False)
    found["traced"] = first()[0].numpy().tolist()

    shuffled = Dataset.range(8).shuffle(8, seed=1).repeat().batch(2)
    found["repeated"] = [numbers(itertools.islice(distribute(shuffled), 4))]
    if rank:  # As if its iterator had read ahead into one more order.
        next(iter(shuffled))
    found["repeated"].append(numbers(itertools.islice(distribute(shuffled), 4)))
    return found


class Noisy(keras.utils.PyDataset):
    def __init__(self, seed):
        super().__init__()
        self.seed, self.epoch = seed, 0

    def __len__(self):
        return 3

    def __getitem__(self, at):
        rows = np.random.default_rng([self.seed, self.epoch]).permutation(len(X))[at::3]
        return X[rows] + self.seed, Y[rows]


def fit_on_own_order(strategy, rank, folder):
    model, split = compiled(strategy), np.random.default_rng(rank).permutation(len(X))[:20]
    noisy = Noisy(rank)
    reorder = callbacks.LambdaCallback(on_epoch_begin=lambda i, _: setattr(noisy, "epoch", i))
    model.fit(noisy, epochs=2, callbacks=[reorder], **QUIET)
    model.fit(X[split], Y[split], BATCH, **QUIET)
    return model.get_weights()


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


def predictions(strategy, rank, folder):
    with strategy.scope():
        model = keras.Sequential([keras.Input(()), keras.layers.Identity()])
    batches = lines(write_files(folder / "predict", 13, 7)).batch(BATCH)
    distributed = strategy.experimental_distribute_dataset(batches)
    return [model.predict(each, verbose=0).tolist() for each in (batches, distributed)]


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


def terminated(strategy, rank, folder):
    """SIGTERM comes within an epoch, at an epoch's last step, and between epochs."""
    model = compiled(strategy, dropout=True)
    start = [variable.numpy() for variable in model.variables]

    def terminate():
        if rank == 1:
            signal.raise_signal(signal.SIGTERM)

    def fit(*more):
        for variable, value in zip(model.variables, start):
            variable.assign(value)
        with strategy.scope():  # As after a restart, the optimizer and the metrics are not built.
            model.compile(keras.optimizers.SGD(0.05, 0.9), "mse", metrics=["mae"])
        batches = Dataset.from_tensor_slices((X, Y)).shuffle(len(X), seed=3).batch(BATCH)
        decay = callbacks.LearningRateScheduler(lambda _, rate: rate * 0.8)
        log = callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: losses.extend([logs["loss"], logs["mae"]])
        )
        try:
            model.fit(batches, epochs=4, callbacks=[decay, log, *more], **QUIET)
        except SystemExit as exit:
            return exit.code, int(model.optimizer.iterations.numpy())
        return [list(losses), *model.get_weights()]

    losses = []
    unbroken = fit()
    losses.clear()
    moments = [on_step(model, number, terminate) for number in (4, 6)]
    moments.append(callbacks.LambdaCallback(on_epoch_end=lambda i, _: i == 2 and terminate()))
    runs = [fit(callbacks.BackupAndRestore(folder.parent / "sigterm"), *moments) for _ in range(4)]
    return unbroken, runs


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
        take = functools.partial(state.take_chiefs, peers_of(strategy), model.weights, None)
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
    *(rows_taken, other_data, predictions, files, stops, only_the_chief_has_a_backup),
    *(chiefs_batches, fit_on_own_order, other_weights),
    *(terminated, collectives_to_start, interfaces, stuck_on_input),
]


def worker(rank, folder):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    own = Path(folder, f"disk_{rank}")
    return {program.__name__: program(strategy, rank, own) for program in PROGRAMS}


@pytest.fixture(scope="module")
def results(run_cluster, tmp_path_factory):
    first, second = run_cluster(worker, folder=str(tmp_path_factory.mktemp("disks")))
    return {name: (first[name], second[name]) for name in first}


def test_each_pass_has_each_row_once_in_a_new_order(results):
    first, second = results["rows_taken"]
    for name in first:
        passes = [a + b for a, b in zip(first[name], second[name])]
        assert sorted(passes[0]) == sorted(passes[1]) == list(range(24)), name
        assert passes[0] != passes[1], name
    assert sorted(second["whole files"][0]) == list(range(8, 16))


def test_workers_with_data_of_their_own_are_told(results):
    for (_, rows), (_, shapes) in results["other_data"]:
        assert "worker 1 differs from that of worker 0: one of its arrays has other rows" in rows
        assert "worker 1 differs from that of worker 0: its arrays have other shapes" in shapes


def test_each_worker_takes_its_rows_of_the_chiefs_batches(results):
    for rank, found in enumerate(results["chiefs_batches"]):
        ragged = [[[b"a\0"]], [[b"a\0"]]] if rank == 0 else [[[]], [[b"b"]]]
        assert found["mixed"] == [([at], 600_000, ragged[at]) for at in range(2)]
        assert found["alike"] == found["longer"] == [rank, 2 + rank, 4 + rank]
        assert found["dropped"] == [list(range(rank, 2 * n, 2)) for n in (1, 3, 2)]
        assert found["traced"] == [rank]
        assert found["sent if alike"] == found["left in the store"] == []


def test_a_seeded_shuffle_before_repeat_has_one_order_on_all_workers(results):
    tf.random.set_seed(None)  # As in the workers, whatever an earlier test has set.
    first, second = (found["repeated"] for found in results["chiefs_batches"])
    passes = [np.stack(pair, 1).ravel().tolist() for pair in zip(first, second)]
    alone = Dataset.range(8).shuffle(8, seed=1).repeat().batch(8)
    assert passes[0] == next(iter(alone)).numpy().tolist() != passes[1]
    assert sorted(passes[1]) == list(range(8))


def test_fit_on_data_in_each_workers_own_order_gives_the_chiefs_result(results):
    expected = fit_on_own_order(tf.distribute.get_strategy(), 0, None)
    for weights in results["fit_on_own_order"]:
        assert_close(weights, expected)


def test_evaluate_predict_and_tf_keras_start_from_the_chiefs_weights(results):
    expected = other_weights(tf.distribute.get_strategy(), 0, None)
    for found in results["other_weights"]:
        assert_close(found, expected)


def test_predict_gives_the_rows_of_files_in_order(results):
    assert results["predictions"] == ([list(range(20))] * 2,) * 2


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


def test_restarts_after_sigterm_end_as_an_unbroken_run_does(results):
    for unbroken, runs in results["terminated"]:
        assert runs[:3] == [(143, 5), (143, 6), (143, 9)]
        assert_close(runs[3][:1], unbroken[:1])
        assert_equal(runs[3][1:], unbroken[1:])


def test_start_up_takes_a_fixed_number_of_collectives(results):
    # Each time: a gather of lengths, a gather of descriptions or digests, and a broadcast.
    assert results["collectives_to_start"] == ([(3, 3, {7.0})] * 2,) * 2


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
