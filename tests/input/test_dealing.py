"""Two workers see one process's batches, or are both told why not. One cluster runs all cases."""

import gc
import itertools
import threading
import weakref
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from shared_vars._tf import waits
from shared_vars.workers.relay import Relay
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.multi_worker.support import BATCH, assert_close, data, error_of, make_model

Dataset = tf.data.Dataset
Policy = tf.data.experimental.AutoShardPolicy
X, Y = data(3 * BATCH)
ROWS = 22  # The last batch is short, and its last share is empty.
QUIET = {"shuffle": False, "verbose": 0}


def write_files(folder, *counts):
    folder.mkdir(parents=True)
    paths = [str(folder / f"part{i}.txt") for i in range(len(counts))]
    for path, rows in zip(paths, np.split(np.arange(sum(counts)), np.cumsum(counts))):
        Path(path).write_text("".join(f"{row}\n" for row in rows))
    return paths


def number(text):
    return tf.strings.to_number(text, tf.int64)


def lines(files):
    return tf.data.TextLineDataset(files).map(number)


def generated(rows):
    return Dataset.from_generator(rows, output_signature=tf.TensorSpec([], tf.int64))


def with_policy(dataset, policy):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


def shares(batches):
    """By step and by replica."""
    return [[share.numpy().tolist() for share in batch.values] for batch in batches]


def joined(first, second):
    """The batches that two workers' `shares` make."""
    assert len(first) == len(second)
    return [
        [x for pair in zip(*step) for share in pair for x in share] for step in zip(first, second)
    ]


def batched(rows):
    return [list(rows[at : at + BATCH]) for at in range(0, len(rows), BATCH)]


def read(strategy, dataset, passes=1, steps=None):
    """This worker's shares in each pass, and whether the chief sent any."""
    with mock.patch.object(Relay, "send", autospec=True, side_effect=Relay.send) as send:
        batches = strategy.experimental_distribute_dataset(dataset)
        found = [shares(itertools.islice(batches, steps)) for _ in range(passes)]
    return *found, send.called


def order(rank):
    return np.random.default_rng(rank).permutation(ROWS)


def shuffled(strategy, rank, folder):
    write_files(folder / "single", *[1] * ROWS)
    datasets = {
        "shuffle": Dataset.range(ROWS).shuffle(ROWS),
        "seeded by rank": Dataset.range(ROWS).shuffle(ROWS, seed=rank),
        "list_files": Dataset.list_files(str(folder / "single/*")).map(
            lambda path: number(tf.strings.strip(tf.io.read_file(path)))
        ),
        "before a map": Dataset.range(ROWS).shuffle(ROWS).map(lambda x: x + 0, 2),
        "generator": generated(lambda: range(ROWS)).shuffle(ROWS),
    }
    return {name: read(strategy, x.batch(BATCH), passes=2) for name, x in datasets.items()}


def in_order(strategy, rank, folder):
    """Each dataset, as the chief reads it, has the rows of `order(0)`."""
    own, table = order(rank), tf.lookup.KeyValueTensorInitializer(np.arange(ROWS), order(rank))
    table, variable = tf.lookup.StaticHashTable(table, -1), tf.Variable(own)
    files = write_files(folder / "files", 19, 1, 1, 1)

    def looked_up(dataset):
        return dataset.map(lambda x: tf.gather(order(0), x))

    cached = lines(files).cache()
    list(cached)
    datasets = {
        "uneven files": looked_up(lines(files)),
        "full cache": with_policy(looked_up(cached), Policy.FILE),
        "too few files": with_policy(
            looked_up(lines(write_files(folder / "1", ROWS))), Policy.FILE
        ),
        "ignore_errors": looked_up(lines(files)).ignore_errors(),
        "other file order": with_policy(looked_up(lines(files[:: 1 - 2 * rank])), Policy.FILE),
        "other arrays": Dataset.from_tensor_slices(own),
        "other generator": generated(lambda: own),
        "other generator, then a map": looked_up(generated(lambda: np.roll(range(ROWS), rank))),
        "other constant": Dataset.range(ROWS).map(lambda x: tf.gather(own, x)),
        "other table": Dataset.range(ROWS).map(table.lookup),
        "other variable": Dataset.range(ROWS).map(variable.sparse_read),
        "other Python": Dataset.range(ROWS).map(
            lambda x: tf.reshape(tf.numpy_function(own.take, [x], tf.int64), [])
        ),
        "other in one batch": generated(
            lambda: [*order(0)[:9], *order(0)[9:11][:: 1 - 2 * rank], *order(0)[11:]]
        ),
    }
    return {name: read(strategy, x.batch(BATCH)) for name, x in datasets.items()}


def by_files(strategy, rank, folder):
    batches = with_policy(lines(write_files(folder, 13, 7)).batch(BATCH), Policy.FILE)
    with strategy.scope():
        model = keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Identity()])
    rows = [x for step in read(strategy, batches)[0] for share in step for x in share]
    distributed = strategy.experimental_distribute_dataset(batches)
    return rows, [model.predict(x, verbose=0).tolist() for x in (batches, distributed)]


def divided(strategy, rank, folder):
    with tf.device("CPU:0"):
        calls = tf.Variable(0)
    lookup = keras.layers.IntegerLookup(vocabulary=np.arange(24), num_oov_indices=0)

    def decode(row):
        calls.assign_add(1)
        return lookup(row)

    def drawn(calls):
        def draw(_):
            return [tf.random.uniform([], seed=1), tf.random.uniform([], seed=1)]

        return Dataset.range(16).map(lambda x: tf.stack(draw(x)), calls).batch(BATCH)

    decoded = Dataset.range(24).map(decode, 2).prefetch(1).map(tf.negative).batch(BATCH)
    repeated = Dataset.range(9).map(tf.negative).batch(BATCH).repeat().prefetch(1)
    return {
        "decoded": (read(strategy, decoded), int(calls)),
        "repeated": read(strategy, repeated, steps=4),
        "parallel draws": read(strategy, drawn(1)),
        "draws in turn": (read(strategy, drawn(None)), [x.numpy().tolist() for x in drawn(None)]),
    }


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, count):
        super().__init__()
        self.x, self.y, self.count = x, y, count

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        return self.x[4 * at : 4 * at + 4], self.y[4 * at : 4 * at + 4], np.ones(4)


def compiled(strategy, library=keras):
    with strategy.scope():
        model = make_model(0, library)
        model.compile(library.optimizers.SGD(0.05, 0.9), "mse")
    return model


def own_data(strategy, rank, folder):
    model, own = compiled(strategy), range(12 * rank, 12 * rank + 12)

    def error(rows):
        return error_of(lambda: read(strategy, rows.batch(4), steps=40))

    return {
        "another `shard`": error(Dataset.range(24).shard(2, rank)),
        "other rows altogether": error(Dataset.from_tensor_slices(X[rank::2]).repeat()),
        "4 batches, and not 3": error(Dataset.range(12 + rank)),
        "2 batches, and not 3": error_of(lambda: model.fit(Batches(X, Y, 3 - rank), **QUIET)),
        "other tensors": error(Dataset.range(4, output_type=[tf.int32, tf.int64][rank])),
        "repeats rows of its own": error(generated(lambda: own).repeat()),
        "no column": [
            error(generated(lambda: own)),
            error(generated(lambda: range(12 + 12 * rank))),
            error(Dataset.range(own.start, own.stop).map(tf.negative)),
            error(lines(write_files(folder, 12, 12)[rank])),
            error_of(lambda: model.fit(Batches(X[own], Y[own], 3), **QUIET)),
        ],
    }


def fit_on_own_order(strategy, rank, folder):
    """The workers drop other remainders, add other noise, and make other splits."""
    model, rows = compiled(strategy), order(rank)
    model.fit(Batches(X[rows] + rank, Y[rows], 5), epochs=2, **QUIET)
    model.fit(X[rows[:20]], Y[rows[:20]], BATCH, **QUIET)
    legacy = compiled(strategy, tf_keras)
    legacy.fit(Dataset.from_tensor_slices((X[rows], Y[rows])).batch(BATCH), epochs=2, verbose=0)
    return [*model.get_weights(), *legacy.get_weights()]


def any_types(strategy, rank, folder):
    """The workers' batches differ in shapes and values. A share is over 4 MiB."""

    def batches():
        for at in range(2):
            yield {
                "id": [2 * at + rank, 2 * at + 1 - rank],
                "wide": np.full((2, 1_100_000 + rank), at + rank, "float32"),
                "ragged": tf.ragged.constant([[b"a\0"] * (1 + rank), [b"b"] * at], tf.string),
                "sparse": tf.SparseTensor([[1, rank]], [True], [2, 2]),
            }

    spec = {
        "id": tf.TensorSpec([2], tf.int32),
        "wide": tf.TensorSpec([2, None]),
        "ragged": tf.RaggedTensorSpec([2, None], tf.string),
        "sparse": tf.SparseTensorSpec([2, 2], tf.bool),
    }
    mixed = Dataset.from_generator(batches, output_signature=spec).map(lambda x: {**x, "no": None})
    firsts = [
        strategy.experimental_local_results(batch)[0]
        for batch in strategy.experimental_distribute_dataset(mixed)
    ]
    return [
        (
            np.unique(x["wide"]).tolist(),
            x["wide"].shape,
            x["ragged"].to_list(),
            x["no"],
            tf.sparse.to_dense(x["sparse"]).numpy().tolist(),
        )
        for x in firsts
    ]


def traced(strategy, rank, folder):
    """Each way to read in a function. Iterators are dropped in the middle of a pass."""

    def dataset():
        return generated(lambda: order(rank)).repeat().batch(BATCH)

    def second(batches):
        iterator = iter(batches)
        next(iterator)
        return iterator.get_next_as_optional().get_value()

    distribute = strategy.experimental_distribute_dataset
    batches = distribute(dataset())
    iterator = iter(batches)
    next(iterator)
    inside = tf.function(lambda: second(distribute(dataset())))
    return {
        "iterator": shares([tf.function(lambda x: next(x))(iterator)]),
        "argument": shares([tf.function(second)(batches)]),
        "captured": shares([tf.function(lambda: second(batches))()]),
        "distributed inside": shares([inside()]),
    }


def failing(strategy, rank, folder):
    def rows():
        yield from range(BATCH)
        if rank:
            raise OSError("the disk is gone")

    return error_of(lambda: read(strategy, generated(rows).batch(BATCH)))


def is_freed(strategy, rank, folder):
    dataset = Dataset.range(8).shuffle(8).batch(4)
    # The watchdog would keep the stack of a call that it saw until its next look, seconds later.
    with mock.patch.object(waits, "calls_in_progress", list):
        read(strategy, dataset)
    weak = weakref.ref(dataset)
    del dataset
    for thread in threading.enumerate():
        if thread.name == "shared_vars input":  # It may not have ended after the last read.
            thread.join(10)
    gc.collect()
    return weak() is None


PROGRAMS = [
    *(own_data, failing),  # The others then show that the strategy is still usable.
    *(shuffled, in_order, by_files, divided, fit_on_own_order, any_types, traced, is_freed),
]


def worker(rank, folder):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    return {x.__name__: x(strategy, rank, Path(folder, f"{x.__name__}_{rank}")) for x in PROGRAMS}


@pytest.fixture(scope="module")
def results(run_cluster, tmp_path_factory):  # noqa: F811
    first, second = run_cluster(worker, replicas=2, folder=str(tmp_path_factory.mktemp("disks")))
    return {name: (first[name], second[name]) for name in first}


def test_each_pass_has_each_row_once_in_a_new_order_and_nothing_is_sent(results):
    first, second = results["shuffled"]
    for name, (*passes, sent) in first.items():
        rows = [np.concatenate(joined(*x)).tolist() for x in zip(passes, second[name])]
        assert sorted(rows[0]) == sorted(rows[1]) == list(range(ROWS)), name
        assert rows[0] != rows[1], name
        assert not sent, name


def test_the_batches_are_the_chiefs_and_are_sent_only_if_they_differ(results):
    first, second = results["in_order"]
    for name, (own, sent) in first.items():
        assert joined(own, second[name][0]) == batched(order(0)), name
        assert sent == name.startswith("other"), name


def test_the_file_policy_deals_files_but_not_in_predict(results):
    (first, _), (second, _) = results["by_files"]
    assert (first, second) == (list(range(13)), list(range(13, 20)))
    for _, predictions in results["by_files"]:
        assert predictions == [list(range(20))] * 2


def test_trailing_maps_run_on_a_workers_own_rows(results):
    first, second = results["divided"]
    (own, sent), calls = first["decoded"]
    assert joined(own, second["decoded"][0][0]) == batched(range(0, -24, -1))
    assert (calls, second["decoded"][1], sent) == (12, 12, False)
    assert joined(first["repeated"][0], second["repeated"][0]) == batched(range(0, -9, -1)) * 2


def test_seeded_draws_in_trailing_maps(results):
    first, second = results["divided"]
    draws = np.concatenate(joined(first["parallel draws"][0], second["parallel draws"][0]))
    assert len(set(draws[:, 0])) == 16
    assert draws[:, 0].tolist() == draws[:, 1].tolist()
    (own, _), alone = first["draws in turn"]
    assert joined(own, second["draws in turn"][0][0]) == alone


def test_workers_with_data_of_their_own_are_told(results):
    for errors in results["own_data"]:
        for cause, found in errors.items():
            for kind, text in found if isinstance(found, list) else [found]:
                assert kind == "ValueError", text
                assert text.startswith("The data of worker 1 differs from that of worker 0")
                assert (
                    cause in text and "distribute_datasets_from_function" in text and "OFF" in text
                )


def test_one_workers_failure_to_read_reaches_all(results):
    (_, chiefs), (_, own) = results["failing"]
    assert "worker 1 has failed to read" in chiefs
    assert "the disk is gone" in own


def test_fit_on_data_in_each_workers_own_order_gives_the_chiefs_result(results):
    expected = fit_on_own_order(tf.distribute.get_strategy(), 0, None)
    for weights in results["fit_on_own_order"]:
        assert_close(weights, expected)


def test_rows_of_any_type_come_from_the_chief(results):
    ragged = [[[b"a\0"]], [[b"a\0"]]], [[[]], [[b"b"]]]
    for rank, found in enumerate(results["any_types"]):
        assert found == [
            ([at], [1, 1_100_000], ragged[rank][at], None, [[bool(rank), False]]) for at in range(2)
        ]


def test_traced_reads_follow_the_chief(results):
    first, second = results["traced"]
    for name in first:
        assert joined(first[name], second[name]) == batched(order(0))[1:2], name


def test_a_dataset_is_freed(results):
    assert results["is_freed"] == (True, True)


def three_workers(rank):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    rows = generated(lambda: order(rank))
    return [read(strategy, x.batch(BATCH))[0] for x in (rows, rows.map(lambda x: x + 0, 2))]


@pytest.mark.soak
def test_the_chief_sends_each_of_three_workers_its_rows(run_cluster):  # noqa: F811
    for by_worker in zip(*run_cluster(three_workers, size=3)):
        assert [[x for (share,) in step for x in share] for step in zip(*by_worker)] == batched(
            order(0)
        )
