"""Repeated reads become one read, and equal constants one constant."""

import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from tests.support import DEVICE_COUNT, devices, executed, executed_nodes, total


def crossings(call):
    """The devices to which the result of a read is sent."""
    nodes = executed_nodes(call)
    constants = {node.name for node in nodes if node.op == "Const"}  # A control edge sends one.
    sends = (node for node in nodes if node.op == "_Send" and node.input[0] not in constants)
    return sorted(
        node.attr["recv_device"].s.decode()[-5:]
        for node in sends
        if "read" in node.attr["tensor_name"].s.decode().lower()
    )


@pytest.mark.parametrize("merge", ["auto", "all"])
def test_a_shared_variable_crosses_to_each_device_once(merge):
    names = devices(min(3, DEVICE_COUNT))
    with tf.device(names[0]):
        w = tf.Variable([[0.5, 0.25], [1.0, 2.0]])

    def towers():
        outputs = []
        for device in range(len(names)):
            with tf.device(names[device]):
                outputs.append(tf.fill([1, 2], device + 1.0) @ w @ w @ w)
        return outputs

    plain, merged = tf.function(towers), shared_vars.function(towers, merge=merge)
    np.testing.assert_array_equal(merged(), plain())
    assert crossings(plain) == sorted(names[1:] * 3)
    assert crossings(merged) == names[1:]
    assert executed(merged)["ReadVariableOp"] == 1
    assert total(shared_vars.explain(merged), "reads_shared") == 3 * len(names) - 1


def test_a_write_between_reads_is_seen():
    w = tf.Variable(1.0)

    @shared_vars.function(merge="all")
    def fn():
        before = w + w
        w.assign_add(10.0, read_value=False)
        return before, w + w

    assert [float(x) for x in fn()] == [2.0, 22.0]
    assert total(shared_vars.explain(fn), "reads_shared") == 2


@pytest.mark.parametrize(
    "formula",
    [
        lambda v, a, b: v[0] * a + v[0] * b,
        lambda v, a, b: tf.add_n([v[2], a, v[0], b, v[1]]),
        lambda v, a, b: a * v[0] + v[1] + 0.3 + b + v[2] + 0.3,
    ],
    ids=["common factor", "sum", "tree of additions"],
)
def test_rounding_does_not_change(formula):
    values = np.random.default_rng(0).normal(size=(5, 256)).astype("float32")
    v, inputs = [tf.Variable(row) for row in values[:3]], list(map(tf.constant, values[3:]))

    def fn(a, b):
        return formula(v, a, b)

    merged = shared_vars.function(fn, merge="all")
    np.testing.assert_array_equal(merged(*inputs), tf.function(fn)(*inputs))
    assert shared_vars.explain(merged, *inputs).changed


def test_a_term_of_a_long_sum_keeps_its_own_buffer():
    """After a sparse update a read is a fresh copy, and AddN starts from such a term."""
    values = np.random.default_rng(0).normal(size=(3, 256)).astype("float32")
    v = [tf.Variable(row) for row in values]
    v[2].scatter_add(tf.IndexedSlices([0.0], [0]))

    def fn():
        return tf.add_n(v), tf.sin(v[2]), tf.cos(v[2])

    merged = shared_vars.function(fn, merge="all")
    np.testing.assert_array_equal(merged(), tf.function(fn)())
    assert total(shared_vars.explain(merged), "reads_shared") == 1


def test_equal_constants_become_one_per_device():
    def fn(x):
        outputs = []
        for device in devices():
            with tf.device(device):
                outputs += [tf.sin(x * 0.9) * 0.9 * 0.9, x * -0.0, x * 0.0]
                outputs += [x * tf.constant(np.ones(300, "float32")) for _ in range(2)]
        return outputs

    x, merged = tf.ones([300]), shared_vars.function(fn, merge="all")
    report = shared_vars.explain(merged, x)
    assert [device.constants_shared for device in report.devices.values()] == [2, 2]
    assert np.array(merged(x)).tobytes() == np.array(tf.function(fn)(x)).tobytes()
    assert not shared_vars.explain(shared_vars.function(fn), x).changed
