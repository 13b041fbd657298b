"""Under merge="auto", variables of every dtype stay where TensorFlow puts them.

Random models run as functions and as exports. Each GPU must run one merged read, no more tensors
may cross between devices, and the results must be the same. It says most under `./dev gpu`.
"""

import collections
import contextlib
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shared_vars
from shared_vars.saved_models import commands
from tests.support import DEVICE_COUNT, DEVICE_TYPE, devices, executed_nodes

v1 = tf.compat.v1
pytestmark = pytest.mark.gpu_subset

KINDS = ("float32", "float16", "bfloat16", "int32", "int64", "bool", "string", "embedding")
EXAMPLES = 10 if DEVICE_TYPE == "GPU" else 2
READS = ("ReadVariableOp", "ResourceGather")
X = np.float32([[0.5, -1.0]])
# Each variable's kind, the device that holds it, and the device that uses its value.
device = st.integers(0, DEVICE_COUNT - 1)
layouts = st.lists(st.tuples(st.sampled_from(KINDS), device, device), min_size=1, max_size=8)
EVERY_KIND = [(kind, at % DEVICE_COUNT, 0) for kind in KINDS for at in (0, 1)]


class Model(tf.Module):
    """Has two float32 variables on each device, so that each has something to merge."""

    def __init__(self, layout, placed=True):
        self.names = devices(DEVICE_COUNT) if placed else [None] * DEVICE_COUNT
        self.layout = (*(("float32", at, at) for at in range(DEVICE_COUNT)),) * 2 + (*layout,)
        self.v = []
        for index, (kind, holder, _) in enumerate(self.layout):
            value = tf.constant([[index + 1.0, 0.0], [0.25, -1.0]])
            if kind != "embedding":
                value = tf.as_string(value) if kind == "string" else tf.cast(value, kind)
            with self.on(holder):
                self.v.append(tf.Variable(value, name=f"v{index}"))

    def on(self, index):
        return tf.device(self.names[index]) if self.names[index] else contextlib.nullcontext()

    def __call__(self, x):
        for variable, (kind, _, user) in zip(self.v, self.layout):
            with self.on(user):
                if kind == "embedding":
                    value = tf.nn.embedding_lookup(variable, [1, 0])
                elif kind == "string":
                    value = tf.strings.to_number(variable)
                else:
                    value = tf.cast(variable.read_value(), tf.float32)
                x = tf.tanh(x @ value)
        return x


def check(before, after):
    """Compares the nodes that ran without merging and with it."""

    def on_gpus(nodes, *ops):
        return collections.Counter(n.device for n in nodes if n.op in ops and "GPU" in n.device)

    def reads(nodes):
        found = collections.Counter(n.device for n in nodes if n.op in READS)
        for node in nodes:
            if node.op == "_ReadVariablesOp":
                found[node.device] += node.attr["N"].i
        return found

    def crossings(nodes):
        return sum(node.op in ("_Send", "_HostSend") for node in nodes)

    assert any(node.op == "_VarHandlesOp" for node in after)
    assert reads(after) == reads(before)  # A variable is read on the device that holds it.
    assert crossings(after) <= crossings(before)
    gpus = on_gpus(before, "ReadVariableOp")
    assert bool(gpus) == (DEVICE_TYPE == "GPU")
    assert on_gpus(after, "_ReadVariablesOp") == dict.fromkeys(gpus, 1)
    assert not on_gpus(after, "ReadVariableOp")


@settings(max_examples=EXAMPLES)
@given(layouts, st.booleans())
@example(EVERY_KIND, False)
def test_functions(layout, nested):
    model, x = Model(layout), tf.constant(X)
    call = tf.function(model.__call__, autograph=False) if nested else model
    plain, merged = (
        wrap(lambda x: call(x), autograph=False) for wrap in (tf.function, shared_vars.function)
    )
    check(executed_nodes(lambda: plain(x)), executed_nodes(lambda: merged(x)))
    np.testing.assert_array_equal(merged(x), plain(x))


def served(path):
    """A request's result, the nodes that it ran, and where each variable is."""
    config = v1.ConfigProto(allow_soft_placement=True, device_count={"CPU": 4})
    with v1.Session(graph=tf.Graph(), config=config) as session:
        signature = v1.saved_model.load(session, ["serve"], path).signature_def["serving_default"]
        (x,), (y,) = signature.inputs.values(), signature.outputs.values()
        trace, options = v1.RunMetadata(), v1.RunOptions(output_partition_graphs=True)
        result = session.run(y.name, {x.name: X}, options, trace)
    nodes = [node for graph in trace.partition_graphs for node in graph.node]
    holders = {}
    for node in nodes:
        if node.op == "VarHandleOp":
            holders[node.attr["shared_name"].s] = node.device
        elif node.op == "_VarHandlesOp":
            holders.update(dict.fromkeys(node.attr["shared_names"].list.s, node.device))
    return result, nodes, holders


def export_tf2(path, layout, placed):
    model = Model(layout, placed)
    serve = tf.function(lambda x: model(x), [tf.TensorSpec(X.shape)], autograph=False)
    policy = "save_variable_devices" if placed else None
    options = tf.saved_model.SaveOptions(experimental_variable_policy=policy)
    tf.saved_model.save(model, path, serve, options)


def export_tf1(path, layout, placed):
    config = v1.ConfigProto(allow_soft_placement=True, device_count={"CPU": 4})
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        x = v1.placeholder(tf.float32, X.shape)
        y = Model(layout, placed)(x)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, path, {"x": x}, {"y": y})


@settings(max_examples=EXAMPLES)
@given(layouts, st.sampled_from([export_tf2, export_tf1]), st.booleans(), st.booleans())
@example(EVERY_KIND, export_tf2, False, False)
@example(EVERY_KIND, export_tf2, False, True)
def test_exports(layout, export, placed, for_gpu):
    with tempfile.TemporaryDirectory() as directory:
        source, merged = f"{directory}/source", f"{directory}/merged"
        export(source, layout, placed)
        device_type = "GPU" if for_gpu else "CPU"
        commands.merge(source, merged, mode="auto", device_type=device_type, verify=False)
        (expected, before, holders), (result, after, new_holders) = served(source), served(merged)
    assert new_holders == holders
    check(before, after)
    np.testing.assert_array_equal(result, expected)
