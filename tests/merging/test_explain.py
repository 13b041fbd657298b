"""What is left unmerged, why, and that it still gives TensorFlow's result."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from shared_vars.functions import capabilities
from shared_vars.rewrite import requirements
from tests.support import DEVICE_TYPE, devices, executed, reasons, total


@pytest.fixture
def pair():
    return tf.Variable(1.0, name="a"), tf.Variable(2.0, name="b")


def check(fn, *args, reason, handles, reads):
    merged = shared_vars.function(fn, merge="all")
    report = shared_vars.explain(merged, *args)
    assert any(reason in found for found in reasons(report)), report
    assert (total(report, "handles_merged"), total(report, "reads_merged")) == (handles, reads)
    np.testing.assert_array_equal(merged(*args), tf.function(fn)(*args))


def test_the_report_is_per_device_and_runs_nothing():
    variables = []
    for device in (0, 0, 1, 1, 1):
        with tf.device(devices()[device]):
            variables.append(tf.Variable(0.0))

    @shared_vars.function
    def step():
        return [v.assign_add(1.0) + 0 for v in variables]

    report = shared_vars.explain(step)
    counts = {name: device.handles_merged for name, device in report.devices.items()}
    assert counts == {f"/device:{DEVICE_TYPE}:0": 2, f"/device:{DEVICE_TYPE}:1": 3}
    assert "3 of 3" in str(report)
    assert ("a CPU would gain nothing" in str(report)) == (DEVICE_TYPE == "CPU")
    assert [float(v.numpy()) for v in variables] == [0.0] * 5
    assert executed(step)["_VarHandlesOp"] == 2


def test_a_plain_function_is_reported_and_stays_plain(pair):
    plain = tf.function(lambda x, scale: (pair[0] + pair[1]) * x * scale)
    report = shared_vars.explain(plain, tf.TensorSpec([]), scale=2.0)
    assert total(report, "handles_merged") == 2
    assert str(report).startswith("This function runs unmerged.")
    assert executed(lambda: plain(tf.constant(1.0), scale=2.0))["_VarHandlesOp"] == 0


def test_off_and_no_variables(pair):
    report = shared_vars.explain(shared_vars.function(lambda: pair[0] + pair[1], merge="off"))
    assert not report.changed
    assert reasons(report) == {"merge is 'off'"}
    assert "Nothing to merge" in str(shared_vars.explain(shared_vars.function(lambda: 1)))


def test_a_variable_passed_as_an_argument(pair):
    a, b = pair
    fn = shared_vars.function(lambda v: a + b + v)
    check(fn.python_function, tf.Variable(4.0), reason="passed in", handles=2, reads=2)
    assert [float(fn(tf.Variable(x))) for x in (4.0, 5.0)] == [7.0, 8.0]


def test_a_table(pair):
    a, b = pair
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [5.0]), 0.0)
    check(lambda: a + b + table[tf.constant(1)], reason="not a variable", handles=2, reads=2)


def test_a_variant(pair):
    a, b = pair
    items = tf.Variable(tf.raw_ops.TensorListFromTensor(tensor=[3.0], element_shape=-1))

    def fn():
        length = tf.raw_ops.TensorListLength(input_handle=items)
        return a + b + tf.cast(length, tf.float32)

    check(fn, reason="variant", handles=2, reads=2)


def test_large_and_unsized_variables_are_read_alone(pair):
    a, b = pair
    large, unsized = tf.Variable(tf.ones([2**20 + 1])), tf.Variable([1.0], shape=[None])
    check(lambda: a + b + tf.reduce_sum(large), reason="over 4 MiB", handles=3, reads=2)
    check(lambda: a + b + unsized, reason="size is not known", handles=3, reads=2)


def test_reads_under_xla(xla, pair):
    a, b = pair
    compiled = tf.function(lambda: a + b, jit_compile=True)
    check(lambda: compiled() * 2, reason="compiled by XLA", handles=2, reads=0)
    tf.config.optimizer.set_jit("autoclustering")
    try:
        check(lambda: a + b, reason="automatic clusters", handles=2, reads=0)
    finally:
        tf.config.optimizer.set_jit(False)


def test_a_returned_handle_keeps_its_variable_alive():
    variables = [tf.Variable(3.0), tf.Variable(4.0), tf.Variable(5.0)]
    fn = shared_vars.function(lambda: (variables[0].handle, variables[1] + variables[2]))
    assert any("returned" in reason for reason in reasons(shared_vars.explain(fn)))
    handle, _ = fn()
    variables.clear()
    del fn
    gc.collect()
    assert float(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)) == 3.0


def test_a_handle_that_a_dataset_takes(pair):
    a, b = pair

    def fn():
        return tf.data.Dataset.from_tensors(1.0).map(lambda x: x + a).get_single_element() + b

    reason = "may keep it" if DEVICE_TYPE == "CPU" else "no kernel for its MapDataset"
    check(fn, reason=reason, handles=0, reads=0)


def test_handles_that_swap_in_a_loop(pair):
    def read(handle):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

    def fn():
        def body(i, x, y, digits):
            return i + 1, y, x, tf.ensure_shape(digits * 100 + read(x) * 10 + read(y), [])

        start = 0, pair[0].handle, pair[1].handle, 0.0
        return tf.while_loop(lambda i, *_: i < 2, body, start)[-1]

    check(fn, reason="changes places", handles=0, reads=0)


@pytest.fixture
def fresh_checks():
    def forget():
        requirements.missing_kernel.cache_clear()
        capabilities.eager_functions.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.parametrize("lack", ["kernel", "published variables"])
def test_a_tensorflow_that_lacks_something_warns_once(pair, monkeypatch, fresh_checks, lack):
    if lack == "kernel":
        monkeypatch.setattr(requirements, "_OPS", ("NoSuchOp",))
    else:
        address = capabilities.runtime.address
        monkeypatch.setattr(
            capabilities.runtime, "address", lambda h: address(h)._replace(name="gone")
        )
    fns = [shared_vars.function(lambda: pair[0] + pair[1]) for _ in range(2)]
    with pytest.warns(RuntimeWarning, match="runs unmerged") as caught:
        assert [float(fn()) for fn in fns] == [3.0, 3.0]
    assert len([w for w in caught if "runs unmerged" in str(w.message)]) == 1
    assert executed(fns[0])["_VarHandlesOp"] == 0
    assert "runs unmerged" in str(shared_vars.explain(fns[0]))
