"""Properties of the flat layout, for any shapes and any subset of a bucket."""

import math

import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import tensorflow as tf

from shared_vars import packed
from shared_vars.optimizers import layout
from tests.packing.training import assert_close, assert_same

SHAPES = st.lists(st.lists(st.integers(0, 3), max_size=3).map(tuple), min_size=1, max_size=6)


@hypothesis.given(SHAPES)
def test_join_is_row_major_and_split_undoes_it(shapes):
    random = np.random.default_rng(0)
    arrays = [np.array(random.normal(size=shape)) for shape in shapes]
    plan = layout.VectorLayout(shapes)
    vector = plan.join([tf.constant(array) for array in arrays])
    assert plan.size == sum(map(math.prod, shapes))
    assert_same([vector.numpy()], [np.concatenate([array.ravel() for array in arrays])])
    assert_same([np.array(part) for part in plan.split(vector)], arrays)


@hypothesis.settings(max_examples=25)
@hypothesis.given(SHAPES, st.integers(1, 200), st.data())
def test_any_sequence_of_subsets_follows_the_plain_optimizer(shapes, bucket_bytes, data):
    everything = list(range(len(shapes)))
    subsets = st.lists(st.sampled_from(everything), min_size=1, unique=True)
    steps = data.draw(st.lists(st.just(everything) | subsets, min_size=2, max_size=4))

    def run(optimizer):
        random = np.random.default_rng(0)
        variables = [tf.Variable(random.normal(size=shape)) for shape in shapes]
        optimizer.build(variables)
        for step in steps:
            gradients = [tf.constant(random.normal(size=shapes[i])) for i in step]
            optimizer.apply(gradients, [variables[i] for i in step])
        return [np.array(variable.numpy()) for variable in variables + optimizer.variables]

    ours, theirs = (keras.optimizers.SGD(0.1, 0.9, weight_decay=0.1) for _ in range(2))
    ours = packed(ours, bucket_bytes=bucket_bytes)
    assert_close(run(ours), run(theirs), 1e-12)
    report = ours.report()
    assert all(bucket.nbytes <= bucket_bytes for bucket in report.buckets)
    assert sum(len(b.variables) for b in report.buckets) + len(report.skipped) == len(shapes)
