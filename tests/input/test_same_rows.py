"""Every replica gets the rows that TensorFlow's own iterator gives it."""

import collections

import hypothesis
import hypothesis.strategies as st
import pytest
import tensorflow as tf

from tests.support import DEVICE_COUNT, devices, mirrored

Pair = collections.namedtuple("Pair", "first second")


def ragged(i):
    return tf.RaggedTensor.from_row_lengths(tf.range(i + 1), [i, 1])


ROWS = {
    "dense": lambda i: tf.cast([i, -i], "float32"),
    "nested": lambda i: {"b": Pair(i, tf.cast(i, "int32")), "a": (tf.strings.as_string(i),)},
    "ragged": lambda i: (ragged(i), i),
    "sparse": lambda i: tf.SparseTensor([[i % 3]], [i], [3]),
}
BATCHES = {
    "plain": lambda rows, size: rows.batch(size),
    "dropped": lambda rows, size: rows.batch(size, drop_remainder=True),
    "short in the middle": lambda rows, size: rows.batch(size).repeat(2),
    "unknown length": lambda rows, size: rows.batch(size).filter(lambda *_: True),
    "unknown size": lambda rows, size: rows.batch(size).concatenate(rows.batch(2 * size)),
    "shuffled": lambda rows, size: rows.shuffle(8, seed=1).batch(size),
    "endless": lambda rows, size: rows.repeat().batch(size),
}
STEPS = 5


def described(batch):
    """A batch's structure, types and values, in a form that can be compared."""
    leaves = tf.nest.flatten(batch, expand_composites=True)
    types = tf.nest.map_structure(lambda value: tf.type_spec_from_value(value).value_type, batch)
    return types, [(x.dtype, x.shape, x.numpy().tolist()) for x in leaves]


def by_next(distributed):
    return [described(batch) for _, batch in zip(range(STEPS), distributed)]


def by_optional(distributed, fetch=lambda iterator: iterator.get_next_as_optional()):
    iterator = iter(distributed)
    optionals = [fetch(iterator) for _ in range(STEPS)]
    return [described(x.get_value()) if x.has_value() else None for x in optionals]


def by_argument(distributed):
    """Takes turns between a function and eager code, on one iterator."""
    iterator, batches = iter(distributed), []
    traced = tf.function(lambda iterator: next(iterator))
    try:
        for step in range(STEPS):
            batches.append(described(iterator.get_next() if step % 2 else traced(iterator)))
    except tf.errors.OutOfRangeError:
        batches.append(None)
    return batches


def by_traced_optional(distributed):
    return by_optional(distributed, tf.function(lambda iterator: iterator.get_next_as_optional()))


@pytest.fixture(scope="module")
def strategies():
    cache = {}

    def both(replicas):
        if replicas not in cache:
            cache[replicas] = mirrored(replicas), tf.distribute.MirroredStrategy(devices(replicas))
        return cache[replicas]

    return both


@hypothesis.settings(max_examples=20, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    kind=st.sampled_from(list(ROWS)),
    batching=st.sampled_from(list(BATCHES)),
    rows=st.integers(1, 11),
    size=st.integers(1, 6),
    replicas=st.integers(1, min(3, DEVICE_COUNT)),
    from_function=st.booleans(),
    to_device=st.booleans(),
    read=st.sampled_from([by_next, by_optional, by_argument, by_traced_optional]),
)
def test_like_tensorflow(
    strategies, kind, batching, rows, size, replicas, from_function, to_device, read
):
    if kind == "sparse":  # TensorFlow's iterator fails on a sparse share of no rows.
        rows, size = rows * replicas, size * replicas

    def dataset(_=None):
        return BATCHES[batching](tf.data.Dataset.range(rows).map(ROWS[kind]), size)

    def seen(strategy):
        options = tf.distribute.InputOptions(experimental_fetch_to_device=to_device)
        if from_function:
            distributed = strategy.distribute_datasets_from_function(dataset, options)
        else:
            distributed = strategy.experimental_distribute_dataset(dataset(), options)
        batches = [read(distributed) for _ in range(2 if batching == "shuffled" else 1)]
        return distributed.element_spec, distributed.cardinality, batches

    ours, stock = strategies(replicas)
    assert seen(ours) == seen(stock)


@pytest.mark.parametrize("batching", BATCHES)
@pytest.mark.parametrize("size", [4, 6])
def test_the_data_policy_is_like_tensorflows(strategies, batching, size):
    """Keras gives it to arrays, and we then build the distributed dataset ourselves."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA

    def seen(strategy):
        dataset = BATCHES[batching](tf.data.Dataset.range(13), size).with_options(options)
        distributed = strategy.experimental_distribute_dataset(dataset)
        return distributed.element_spec, distributed.cardinality, by_next(distributed)

    ours, stock = strategies(min(3, DEVICE_COUNT))
    assert seen(ours) == seen(stock)
