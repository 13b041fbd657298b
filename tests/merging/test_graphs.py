"""`merge_graph` on TF1 graphs."""

import collections
import contextlib

import numpy as np
import pytest
import tensorflow as tf

from shared_vars import merge_graph
from tests.support import DEVICE_TYPE, reasons, total

v1 = tf.compat.v1


def ops(graph_def):
    return collections.Counter(node.op for node in graph_def.node)


@contextlib.contextmanager
def session_on(graph_def):
    with tf.Graph().as_default():
        tf.import_graph_def(graph_def, name="")
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            yield session


def run(graph_def, *steps, feed=None):
    with session_on(graph_def) as session:
        session.run("init")
        return [session.run(step, feed) for step in steps]


def finish(graph):
    with graph.as_default():
        v1.global_variables_initializer()
    return graph.as_graph_def()


def matrix(value, name=None):
    return tf.Variable([[value]], name=name)


@pytest.fixture(scope="module")
def trainer():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder_with_default([[1.5]], [1, 1], name="x")
        for layer in range(4):
            with tf.device(f"/device:{DEVICE_TYPE}:{layer // 2}"):
                x = tf.tanh(x @ matrix(0.5 + layer, f"w{layer}") + tf.Variable([0.1]))
        v1.train.AdamOptimizer(0.1).minimize(tf.identity(x, "y"), name="train")
        saver = v1.train.Saver()
        finish(graph)
        return v1.train.export_meta_graph(saver_def=saver.as_saver_def())


@pytest.mark.parametrize("merge", ["auto", "all"])
def test_training_gives_the_same_bits(trainer, merge):
    source = trainer.graph_def
    before = source.SerializeToString(deterministic=True)
    merged, report = merge_graph(source, ["y:0", "train"], merge=merge)
    assert source.SerializeToString(deterministic=True) == before
    assert (ops(merged)["_VarHandlesOp"], ops(merged)["VarHandleOp"]) == (2, 0)
    assert ops(merged)["_ReadVariablesOp"] >= 2
    assert report.only("y").devices[f"/device:{DEVICE_TYPE}:1"].handles_merged == 4
    steps = ["y:0", "train", "train", "y:0"]
    np.testing.assert_equal(run(merged, *steps), run(source, *steps))

    again, report = merge_graph(merged, ["y:0", "train"], merge=merge)
    assert again == merged
    assert not report.changed
    assert "already merged" in reasons(report)


def test_a_colocation_across_devices_moves_no_variable():
    with tf.Graph().as_default() as graph:
        with tf.device("CPU:0"):
            ids = tf.constant([0], name="ids")
        with tf.device("CPU:1"):
            a, b = matrix(2.0), matrix(3.0)
        with v1.colocate_with(ids):
            row = tf.raw_ops.ResourceGather(resource=a.handle, indices=ids, dtype=a.dtype)
        tf.matmul(row, b, name="y")
    source = finish(graph)

    def handle_devices(graph_def):
        config = v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)
        trace, options = v1.RunMetadata(), v1.RunOptions(output_partition_graphs=True)
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            tf.import_graph_def(graph_def, name="")
            session.run("init")
            assert session.run("y:0", options=options, run_metadata=trace) == 6.0
        nodes = (node for part in trace.partition_graphs for node in part.node)
        return {node.op: node.device[-5:] for node in nodes if "VarHandle" in node.op}

    assert handle_devices(source) == {"VarHandleOp": "CPU:1"}
    assert handle_devices(merge_graph(source, "y:0")[0]) == {"_VarHandlesOp": "CPU:1"}


def test_collections_and_the_saver_still_work(trainer, tmp_path):
    meta_graph = type(trainer)()
    meta_graph.CopyFrom(trainer)
    meta_graph.graph_def.CopyFrom(merge_graph(trainer.graph_def, "y:0", merge="all")[0])
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as s:
        saver = v1.train.import_meta_graph(meta_graph)
        s.run("init")
        path, before = saver.save(s, str(tmp_path / "weights")), s.run("y:0")
        s.run(v1.trainable_variables()[-2].assign([[0.0]]))
        assert s.run("y:0") != before
        v1.train.Saver().restore(s, path)  # A new one finds the variables by their names.
        assert s.run("y:0") == before


def test_a_cached_variable_can_be_imported():
    with tf.Graph().as_default():
        a, b = (tf.Variable([[x]], caching_device="/device:CPU:0") for x in (2.0, 3.0))
        tf.matmul(a, b, name="y")
        v1.global_variables_initializer()
        meta_graph = v1.train.export_meta_graph()
    meta_graph.graph_def.CopyFrom(merge_graph(meta_graph.graph_def, "y:0", merge="all")[0])
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(meta_graph)
        session.run("init")
        assert session.run("y:0") == 6.0


def test_a_fetch_needs_only_its_own_variables():
    with tf.Graph().as_default() as graph:
        a, b, c, d = (matrix(x, name) for x, name in zip((2.0, 3.0, 4.0, 5.0), "abcd"))
        tf.matmul(a, b, name="ab"), tf.matmul(c, d, name="cd")
    merged, _ = merge_graph(graph.as_graph_def(), ["ab:0", "cd:0"], merge="all")
    assert ops(merged)["_ReadVariablesOp"] == 2
    with session_on(merged) as session:
        session.run(["a/Assign", "b/Assign"])
        assert session.run("ab:0") == 6.0
    together, _ = merge_graph(graph.as_graph_def(), {"both": ["ab:0", "cd:0"]}, merge="all")
    assert ops(together)["_ReadVariablesOp"] == 1


def test_a_read_that_an_initializer_needs_stays_alone():
    with tf.Graph().as_default() as graph:
        first = matrix(2.0, "first").read_value()
        second = tf.Variable(tf.zeros([1, 1]), name="second")
        tf.raw_ops.AssignVariableOp(resource=second.handle, value=first * 2, name="copy")
        tf.matmul(first, second, name="y")
    merged, _ = merge_graph(graph.as_graph_def(), "y:0", merge="all")
    with session_on(merged) as session:
        session.run("first/Assign")
        session.run("copy")
        assert session.run("y:0") == 8.0


def test_named_reads_and_constants_can_be_fetched_and_fed():
    with tf.Graph().as_default() as graph:
        a, b = matrix(2.0).value(), matrix(3.0).value()
        scales = [tf.constant(5.0) for _ in range(3)]
        y = tf.identity(a @ b * scales[0] * scales[1] * scales[2], "y")
    merged, report = merge_graph(finish(graph), y, feeds=[scales[0]], keep=[a], merge="all")
    assert (total(report, "reads_merged"), total(report, "constants_shared")) == (2, 1)
    assert run(merged, "y:0", a.name) == [750.0, 2.0]
    assert run(merged, "y:0", feed={a.name: [[1.0]], scales[0].name: 1.0}) == [75.0]


@pytest.mark.parametrize("v2", [False, True], ids=["switch and merge", "functional"])
def test_control_flow(v2):
    (v1.enable_control_flow_v2 if v2 else v1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as graph:
            a, b, c, d = map(matrix, (2.0, 3.0, 4.0, 5.0))
            flag = v1.placeholder(tf.bool, [], "flag")
            x = tf.cond(flag, lambda: a @ b, lambda: c @ d)
            _, x = tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x @ a @ b), (0, x))
            tf.identity(x, "y")
    finally:
        v1.enable_control_flow_v2()
    merged, report = merge_graph(finish(graph), "y:0", merge="all")
    assert (total(report, "handles_merged"), total(report, "reads_merged")) == (4, 6 if v2 else 0)
    assert [run(merged, "y:0", feed={"flag:0": x}) for x in (True, False)] == [[216.0], [720.0]]
    assert merge_graph(merged, "y:0", merge="all")[0] == merged


def test_unplaced_variables_tied_to_different_devices_stay_apart():
    with tf.Graph().as_default() as graph:
        parts = []
        for device in (0, 0, 1, 1):
            variable = tf.Variable([1.0, 2.0])
            with tf.device(f"/device:{DEVICE_TYPE}:{device}"):
                parts.append(
                    tf.raw_ops.ResourceGather(resource=variable.handle, indices=1, dtype=1)
                )
        tf.add_n(parts, "y")
    merged, _ = merge_graph(finish(graph), "y:0")
    assert ops(merged)["_VarHandlesOp"] == 2
    assert run(merged, "y:0") == [8.0]


@pytest.mark.parametrize(("device_type", "reads"), [("CPU", 0), ("gpu", 2)])
def test_device_type_decides_for_unplaced_reads(device_type, reads):
    with tf.Graph().as_default() as graph:
        tf.add(matrix(1.0), matrix(2.0), name="y")
    _, report = merge_graph(graph.as_graph_def(), "y:0", device_type=device_type)
    assert (total(report, "handles_merged"), total(report, "reads_merged")) == (2, reads)


def counted_up():
    variable = tf.Variable(np.int64(0))
    tf.raw_ops.ResourceCountUpTo(resource=variable.handle, limit=9, T="int64")
    return variable


def beside_a_string_op():
    variable = tf.Variable(1.0)
    with v1.colocate_with(variable.handle):
        tf.strings.upper("a")
    return variable


@pytest.mark.parametrize("device_type", ["CPU", "GPU"])
@pytest.mark.parametrize(
    "odd_one", [lambda: tf.Variable("x"), lambda: tf.Variable(1), counted_up, beside_a_string_op]
)
def test_a_variable_that_a_gpu_cannot_hold_stays_apart(odd_one, device_type):
    def merged_on(device):
        with tf.Graph().as_default() as graph, tf.device(device):
            tf.identity_n([odd_one(), matrix(1.0) @ matrix(2.0)], name="y")
        _, report = merge_graph(graph.as_graph_def(), "y:0", merge="all", device_type=device_type)
        return total(report, "handles_merged"), total(report, "reads_merged")

    assert merged_on(None) == merged_on("GPU:0") == (2, 2)
    assert merged_on("CPU:0") == (3, 3)


def test_handles_that_must_stay():
    with tf.Graph().as_default() as graph:
        options = {"dtype": tf.float32, "shape": []}
        tf.raw_ops.VarHandleOp(shared_name="cd2c89b7-88b7-44c8-ad83-06c2a9158347", **options)
        tf.raw_ops.VarHandleOp(shared_name="a", allowed_devices=["/device:CPU:0"], **options)
        with tf.control_dependencies([tf.no_op("gate")]):
            tf.raw_ops.VarHandleOp(shared_name="b", **options)
        tf.raw_ops.VarHandleOp(shared_name="c", **options)
        v1.Variable(1.0, use_resource=False)
    merged, report = merge_graph(graph.as_graph_def(), "gate")
    assert merged == graph.as_graph_def()
    assert len(reasons(report)) == 4
    assert "Ref variables" in str(report)


def test_a_tpu_cluster_and_its_variables_are_left_alone():
    with tf.Graph().as_default() as graph:
        with tf.device("/device:TPU:0"):
            inside, outside = [matrix(1.0), matrix(2.0)], [matrix(3.0), matrix(4.0)]
            tf.matmul(*outside, name="y")
        (z,) = v1.tpu.rewrite(lambda x: x @ inside[0] @ inside[1] * 2.0 * 2.0, [tf.ones([1, 1])])
    source = graph.as_graph_def()
    for merge in ("auto", "all"):
        merged, report = merge_graph(source, ["y:0", z], merge=merge)
        tpu = report.devices["/device:TPU:0"]
        assert (tpu.handles, tpu.handles_merged, tpu.reads_merged) == (4, 2, 2)
        after = {node.name: node for node in merged.node}
        handles = {variable.handle.op.name for variable in inside}
        untouched = [n for n in source.node if "_tpu_replicate" in n.attr or n.name in handles]
        assert len(untouched) > 8
        assert [after[node.name] for node in untouched] == untouched


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"graph_def": tf.Graph()}, TypeError, "as_graph_def"),
        ({"fetches": ["nowhere:0"]}, ValueError, "'nowhere:0', but the graph has no such node"),
        ({"fetches": []}, ValueError, "fetches is empty"),
        ({"fetches": [3]}, TypeError, "tensors, ops or their names"),
        ({"device_type": "cuda"}, ValueError, "device_type"),
        ({"merge": "on"}, ValueError, "merge must be"),
    ],
)
def test_bad_arguments(trainer, arguments, error, message):
    with pytest.raises(error, match=message):
        merge_graph(**{"graph_def": trainer.graph_def, "fetches": "y:0", **arguments})
