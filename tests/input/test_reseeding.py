"""Two copies of a pipeline stand for two workers' own, and must give one order."""

import keras
import pytest
import tensorflow as tf

from shared_vars.input import reseeding

Dataset = tf.data.Dataset
ROWS = 40
pytestmark = pytest.mark.usefixtures("no_global_seed")


@pytest.fixture
def no_global_seed():
    tf.random.set_seed(None)


def alike(dataset, seed=7, keep_seeds=True):
    return reseeding.reseeded(dataset, seed, keep_seeds=keep_seeds, shifts={})


def rows(dataset):
    return [int(row) for row in dataset]


def tens(start):
    return Dataset.range(10 * start, 10 * start + 10)


def noisy(row):
    return row, tf.random.uniform([])


PIPELINES = {
    "shuffle": lambda: Dataset.range(ROWS).cache().shuffle(ROWS),
    "inner shuffle": lambda: Dataset.range(4).interleave(lambda i: tens(i).shuffle(10), 2),
    "permutation": lambda: (
        Dataset.range(1).map(lambda _: tf.random.shuffle(tf.range(ROWS))).unbatch()
    ),
    "mixture": lambda: Dataset.sample_from_datasets(
        [tens(i) for i in range(4)], rerandomize_each_iteration=True
    ),
    "drawn buckets": lambda: (
        Dataset.range(ROWS)
        .map(lambda row: row, num_parallel_calls=4, deterministic=False)
        .map(noisy)
        .group_by_window(lambda _, r: tf.cast(3 * r, tf.int64), lambda _, rows: rows, 5)
        .map(lambda row, _: row)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_copies_agree_and_each_pass_has_a_new_order(name):
    first, second = (alike(PIPELINES[name]()) for _ in range(2))
    passes = [rows(first), rows(first)]
    assert passes == [rows(second), rows(second)]
    assert passes[0] != passes[1]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(ROWS))


def test_two_parts_of_a_shuffle_that_keeps_its_order_stay_apart():
    whole = Dataset.range(ROWS).shuffle(ROWS, reshuffle_each_iteration=False)
    held_out, rest = alike(whole.take(10), 1), alike(whole.skip(10).shuffle(ROWS), 2)
    assert rows(held_out) == rows(held_out) != list(range(10))
    assert sorted(rows(held_out) + rows(rest)) == list(range(ROWS))


def test_seeds_are_kept_unless_the_workers_differ_in_them():
    seeded = Dataset.range(ROWS).shuffle(ROWS, seed=1)
    assert alike(seeded) is seeded
    first, second = (Dataset.range(ROWS).shuffle(ROWS, seed=seed) for seed in (1, 2))
    assert rows(alike(first, keep_seeds=False)) == rows(alike(second, keep_seeds=False))


def test_variables_tables_and_caches_are_still_the_originals():
    calls, offset = tf.Variable(0, dtype=tf.int64), tf.Variable(0, dtype=tf.int64)
    lookup = keras.layers.IntegerLookup(vocabulary=[0, 1, 2])

    def counted(row):
        calls.assign_add(1)
        return row

    data = Dataset.range(3).map(counted).cache().shuffle(3).map(lambda x: lookup(x) + offset)
    data = alike(data)
    assert sorted(rows(data)) == [1, 2, 3]
    offset.assign(10)
    assert sorted(rows(data)) == [11, 12, 13]
    assert calls.numpy() == 3
