"""How many transfers a partitioned step makes, and what its report says of them."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks import models, transfers
from tests import support
from tests.partition import comparing

_BATCH = comparing.numbers(5, 3)


@pytest.mark.gpu_subset
@pytest.mark.parametrize("replicas", [2, 3])
def test_sums_of_all_dtypes_travel_together_and_leave_equal_bits(replicas):
    dtypes = [tf.float16, tf.float32, tf.float64, tf.int64]
    strategy = support.mirrored(replicas)
    with strategy.scope():
        totals = [tf.Variable(tf.zeros(3, x)) for x in dtypes]

    def terms(x):
        return [tf.cast(x * 2.0**56 if t.is_integer else x / 3, t) for t in dtypes]

    def step(x):
        for total, term in zip(totals, terms(x)):
            total.assign(tf.reduce_sum(term, 0))

    step = strategy.partition(tf.autograph.experimental.do_not_convert(step))
    nodes = support.executed_nodes(lambda: step(_BATCH))
    for total, term in zip(totals, terms(_BATCH)):
        first, *others = support.per_replica(strategy, total)
        assert others == [first] * (replicas - 1)
        tolerance = {tf.float16: 2e-3, tf.int64: 0}.get(total.dtype, 1e-6)
        np.testing.assert_allclose(first, np.sum(term, 0), tolerance)
    sums = [x for x in nodes if x.op in ("AddN", "CollectiveReduceV2")]
    assert 0 < len(sums) == len({x.device for x in sums})
    assert [x.number for x in comparing.exchanges(strategy)] == [1] * len(dtypes)


@pytest.mark.gpu_subset
@pytest.mark.skipif(support.DEVICE_TYPE != "GPU", reason="CPUs share their memory")
def test_each_exchange_between_gpus_is_one_hop():
    """A layer costs an exchange forwards and one backwards. The update adds three hops."""
    counts = transfers.of_a_step(support.mirrored(4), functools.partial(models.normalized, 2))
    assert counts.collectives == 4 * 2 * 2
    assert counts.chain <= 2 * 2 + 3
    assert counts.copies <= 18


def test_the_gradient_of_a_square_waits_for_the_backward_pass():
    """Otherwise `2 * x` is computed at once, and kept beside `x`."""

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(tf.square(x)))
        return tape.gradient(loss, x)

    step = comparing.partitioned(support.mirrored(), step)
    functions = step.concrete_function(_BATCH).graph.as_graph_def().library.function
    products = [x for f in functions for x in f.node_def if x.op == "Mul"]
    (doubled,) = [x for x in products if "Const" in x.input[1]]
    assert [x for x in doubled.input if x.startswith("^")]


def test_the_report_marks_a_gather_that_lacks_a_rule_and_names_its_layer():
    def across_rows(x):
        return tf.cumsum(x, 0)

    def without_a_rule(x):
        return tf.raw_ops.DeepCopy(x=x)

    inputs = keras.Input((3,))
    outputs = [
        keras.layers.Lambda(fn, (3,), name=name)(inputs * 2)
        for name, fn in [("first", across_rows), ("first_1", without_a_rule)]
    ]
    strategy, model = support.mirrored(), keras.Model(inputs, outputs, name="model")
    strategy.partition(model)(_BATCH)
    found = {x.op: (x.layer, x.lacks_rule) for x in comparing.exchanges(strategy)}
    assert found == {"Cumsum": ("model/first", False), "DeepCopy": ("model/first_1", True)}
    assert "DeepCopy (no rule)" in str(strategy.tracing_report())


def test_the_report_names_weights_that_are_not_mirrored():
    strategy, weight = support.mirrored(), tf.Variable(1.0, name="outsider")
    strategy.partition(lambda x: x * weight)(_BATCH)
    assert strategy.tracing_report().runs[-1].unmirrored == ("outsider:0",)
    assert "outside the scope: outsider:0" in str(strategy.tracing_report())
