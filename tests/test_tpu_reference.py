"""Our groups beside those of TensorFlow's VariableMergerPass, which only tensorflow-tpu has.

Run it with `./dev tpu`. The pass runs on the CPU; no TPU is needed.
"""

import importlib.metadata

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from shared_vars import merge_graph

v1 = tf.compat.v1
pytestmark = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="tensorflow-tpu")), reason="run by ./dev tpu"
)

# For each variable: its device, and the gate (0 for none) that its read waits for.
layouts = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=12)


def build(layout):
    with tf.Graph().as_default() as graph:
        gates = [[], [tf.random.uniform([]).op], [tf.random.uniform([]).op]]
        reads = []
        for index, (device, gate) in enumerate(layout):
            with tf.device(f"/device:CPU:{device}"):
                handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=f"v{index}")
                value = tf.constant(index, tf.int64)
                tf.raw_ops.AssignVariableOp(resource=handle, value=value, name=f"init{index}")
                with tf.control_dependencies(gates[gate]):
                    reads.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64))
        tf.stack(reads, name="y")
    return graph.as_graph_def()


def groups(nodes):
    """The sets of variables that share a handle op, and those that share a read."""
    names = {n.name: n.attr["shared_names"].list.s for n in nodes if n.op == "_VarHandlesOp"}

    def variable(tensor):
        node, _, port = tensor.partition(":")
        return names[node][int(port or 0)]

    reads = (node.input[: node.attr["N"].i] for node in nodes if node.op == "_ReadVariablesOp")
    return set(map(frozenset, names.values())), {frozenset(map(variable, x)) for x in reads}


def run(graph_def, count):
    """The value of `y`, and the nodes that ran after TensorFlow's own passes."""
    config = v1.ConfigProto(device_count={"CPU": 3})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
    with tf.Graph().as_default():
        tf.import_graph_def(graph_def, name="")
        with v1.Session(config=config) as session:
            session.run([f"init{index}" for index in range(count)])
            value = session.run("y:0", options=options, run_metadata=metadata)
    return value.tolist(), [node for graph in metadata.partition_graphs for node in graph.node]


def test_the_same_groups_and_values():
    compared = []

    @settings(max_examples=100)
    @given(layouts)
    def check(layout):
        source = build(layout)
        merged, _ = merge_graph(source, "y:0", merge="all")
        value, reference = run(source, len(layout))
        assert groups(merged.node) == groups(reference)
        assert run(merged, len(layout))[0] == value == list(range(len(layout)))
        compared.extend(groups(reference)[1])

    check()
    assert len(compared) > 50
