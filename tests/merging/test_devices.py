"""The rewrite on protos, for devices that need not be present."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import shared_vars
from shared_vars._tf import runtime
from shared_vars.rewrite.function_defs import merge_function
from shared_vars.rewrite.options import Options
from shared_vars.rewrite.variables import Variable
from tests.support import reasons

TASK = "/job:localhost/replica:0/task:0/device:"


def rewritten(fn, devices, merge="auto"):
    """Traces `fn`, and rewrites it as though its captured variables were on `devices`."""
    concrete = tf.function(fn, autograph=False).get_concrete_function()
    captures = {
        at: Variable(f"v{at}", TASK + device, *runtime.address(handle))
        for at, (handle, device) in enumerate(zip(concrete.captured_inputs, devices))
    }
    before = concrete.function_def.SerializeToString(deterministic=True)
    result = merge_function(concrete.function_def, runtime.definition, captures, Options(merge))
    assert concrete.function_def.SerializeToString(deterministic=True) == before
    return result


def placed(result, op):
    """For each node of an op, at any depth: its device and how many variables it serves."""
    functions = filter(None, [result.function, *result.callees])
    nodes = [node for function in functions for node in function.node_def if node.op == op]
    return sorted((node.device.removeprefix(TASK), node.attr["N"].i) for node in nodes)


def matrices(count):
    return [tf.Variable([[float(i)]]) for i in range(count)]


def product(variables):
    result = tf.ones([1, 1])
    for variable in variables:
        result = result @ variable
    return result


@pytest.mark.parametrize(
    ("merge", "combine", "on_cpu"),
    [("auto", sum, False), ("auto", product, True), ("all", sum, True)],
)
def test_one_op_per_device_even_in_nested_functions(merge, combine, on_cpu):
    devices, v = ["CPU:0", "GPU:0", "GPU:1", "TPU:0"], matrices(8)
    read_on = devices if on_cpu else devices[1:]
    inner = tf.function(lambda: combine(v), autograph=False)
    middle = tf.function(lambda: tf.cond(tf.random.uniform([]) < 2, inner, lambda: tf.ones([1, 1])))
    result = rewritten(middle, devices * 2, merge)
    assert placed(result, "_VarHandlesOp") == [(device, 2) for device in devices]
    assert placed(result, "_ReadVariablesOp") == [(device, 2) for device in read_on]
    assert not result.function.signature.input_arg


def test_off_changes_nothing():
    v = matrices(2)
    assert rewritten(lambda: product(v), ["GPU:0"] * 2, "off").function is None


def test_a_function_called_with_other_variables_gets_its_own_groups():
    v = matrices(4)
    shared = tf.function(lambda a, b: product([a, b]), autograph=False)
    result = rewritten(lambda: shared(*v[:2]) + shared(*v[2:]), ["GPU:0"] * 3 + ["GPU:1"])
    assert placed(result, "_ReadVariablesOp") == [("GPU:0", 2)]
    called = [n.attr["f"].func.name for n in result.function.node_def if "f" in n.attr]
    assert sorted("_merged_" in name for name in called) == [False, True]


def test_reads_do_not_cross_a_write():
    a, b, c = matrices(3)

    def fn():
        before = product([a, b, c])
        a.assign(before)
        return product([a, b])

    result = rewritten(fn, ["GPU:0"] * 3)
    nodes = {node.name: node for node in result.function.node_def}
    (merged,) = (name for name, node in nodes.items() if node.op == "_ReadVariablesOp")
    (write,) = (node for node in nodes.values() if node.op == "AssignVariableOp")
    (late,) = (node for node in nodes.values() if node.op == "ReadVariableOp")
    assert f"^{merged}" in write.input
    assert f"^{write.name}" in late.input
    assert set(result.function.control_ret.values()) <= nodes.keys()


@pytest.mark.parametrize("device", ["CPU:0", "GPU:0", "TPU:0"])
def test_every_merged_handle_has_a_kernel(device):
    names = "float32 float16 bfloat16 int32 int64 uint8 uint32 bool complex64"
    v = [tf.Variable(tf.zeros([], name)) for name in names.split()] + [tf.Variable("text")]
    result = rewritten(lambda: [x.read_value() for x in v], [device] * len(v))
    (node,) = (node for node in result.function.node_def if node.op == "_VarHandlesOp")
    merged = set(node.attr["dtypes"].list.type)

    (kernel,) = (
        kernel
        for kernel in kernels.get_registered_kernels_for_op("_VarHandlesOp").kernel
        if kernel.device_type == ("CPU" if device == "CPU:0" else "DEFAULT")
    )
    every = {x.dtype.as_datatype_enum for x in v}
    if device == "CPU:0":
        assert not kernel.constraint
        assert merged == every
    else:
        assert merged == every & set(kernel.constraint[0].allowed_values.list.type) != every
        assert any("no kernel" in reason for reason in reasons(result.report))


def test_a_variable_whose_user_has_no_kernel_stays_apart():
    v, counter = matrices(2), tf.Variable(np.int64(0))

    def fn():
        return product(v), tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=9, T="int64")

    result = rewritten(fn, ["GPU:0"] * 3)
    assert placed(result, "_VarHandlesOp") == [("GPU:0", 2)]
    assert "GPU has no kernel for its ResourceCountUpTo" in reasons(result.report)


def test_functions_nested_deeper_than_python_recurses():
    v = matrices(2)
    leaf = tf.function(lambda: product(v), autograph=False)
    template = tf.function(lambda: leaf(), autograph=False).get_concrete_function().function_def
    library, callee = {}, None
    for depth in range(1500):
        function = type(template)()
        function.CopyFrom(template)
        function.signature.name = f"level_{depth}"
        if callee:
            function.node_def[0].attr["f"].func.name = callee
        callee = function.signature.name
        library[callee] = function
    captures = {i: Variable("v", TASK + "GPU:0", *runtime.address(v[i].handle)) for i in range(2)}
    result = merge_function(
        library[callee], lambda x: library.get(x) or runtime.definition(x), captures, Options()
    )
    assert placed(result, "_ReadVariablesOp") == [("GPU:0", 2)]
    assert len(result.callees) == 1500


def test_a_function_that_each_device_calls_stays_one_function():
    names, v = ["GPU:0", "GPU:1", "GPU:2"], matrices(6)
    attributes = {"_noinline": True}
    replica = tf.function(
        lambda a, b: a + b + a, autograph=False, experimental_attributes=attributes
    )
    concrete = replica.get_concrete_function(*v[:2])

    def step():
        results = []
        for at, name in enumerate(names):
            with tf.device(name):
                results.append(concrete(*v[2 * at : 2 * at + 2]))
        return results

    result = rewritten(step, sorted(names * 2))
    assert len(result.callees) == 1
    assert {node.device for node in result.callees[0].node_def} == {""}
    assert [device.reads_merged for device in result.report.devices.values()] == [3, 3, 3]


def test_reads_behind_a_remote_call():
    with tf.device("CPU:0"):
        v = matrices(2)
    inner = tf.function(lambda: product(v), autograph=False).get_concrete_function()

    def fn():
        with tf.device("CPU:0"):
            arguments = {"args": inner.captured_inputs, "Tout": [tf.float32], "f": inner}
            return tf.raw_ops.RemoteCall(target=TASK + "CPU:0", **arguments)[0] + 1

    merged = shared_vars.function(fn, autograph=False)
    (device,) = shared_vars.explain(merged).devices.values()
    assert (device.handles_merged, device.reads_merged) == (2, 2)
    assert merged() == 1.0
