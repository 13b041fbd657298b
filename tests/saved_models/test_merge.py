"""What `shared-vars merge` writes."""

import json

import pytest
import tensorflow as tf
from tensorflow.python.framework import convert_to_constants

from tests.saved_models import exports
from tests.saved_models.serving import Server, files, proto, rewrite, stored_ops, values

v1 = tf.compat.v1
X = tf.constant([1.0, 2.0])


@pytest.mark.parametrize("mode", ["auto", "all"])
@pytest.mark.parametrize("export", exports.INPUTS)
def test_a_session_runs_merged_ops_and_gives_the_same_outputs(exported, merged, export, mode):
    source, x = exported(export), exports.INPUTS[export]
    # "all" adds to what "auto" does, so it alone pays for the command's own check.
    path, out = merged(source, f"--merge={mode}", *["--noverify"] * (mode == "auto"))
    before, after = Server(source), Server(path)
    assert after(x=x) == before(x=x)
    assert before.ops["VarHandleOp"] > 1
    assert after.ops["_VarHandlesOp"] == 1
    assert after.ops["VarHandleOp"] == 0
    has_layers = export not in (exports.stateful, exports.tf1)
    assert bool(stored_ops(path)["_ReadVariablesOp"]) == (has_layers or mode == "all")
    assert ("serving_default" in out and ": identical" in out) == (mode == "all")
    assert "Not tried" not in out
    assert "no longer suits TFLite, ONNX or freezing" in out


@pytest.mark.parametrize("export", [exports.keras3, exports.stateful, exports.tf1])
def test_tf_saved_model_load_gives_the_same_outputs(exported, merged, export):
    source, x = exported(export), tf.constant(exports.INPUTS[export])
    path, _ = merged(source, "--merge=all", "--noverify")
    before, after = (tf.saved_model.load(str(p), ["serve"]) for p in (source, path))
    call = "serving_default"
    assert values(after.signatures[call](x=x)) == values(before.signatures[call](x=x))


def test_a_signature_that_writes_keeps_its_order(exported, merged):
    server = Server(merged(exported(exports.stateful), "--merge=all", "--noverify")[0])
    assert server(x=["two", "1"]) == {"y": [130.5, 20.5]}
    assert server("bump") == {"before": 10.0, "after": 21.0}
    assert server("bump") == {"before": 21.0, "after": 42.0}
    assert server(x=["two", "1"]) == {"y": [220.5, 80.5]}


@pytest.mark.parametrize("export", [exports.stateful, exports.tf_keras, exports.tf1])
def test_all_but_the_graph_survives(exported, merged, export):
    source = exported(export)
    before = files(source)
    path, _ = merged(source, "--merge=all", "--noverify")
    after = files(path)
    assert files(source) == before
    assert after.keys() == before.keys()
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {"saved_model.pb", "fingerprint.pb"} & before.keys()

    old, new = proto(source), proto(path)
    for model in (old, new):
        for meta_graph in model.meta_graphs:
            meta_graph.ClearField("graph_def")
            meta_graph.meta_info_def.ClearField("stripped_op_list")
    assert new == old


@pytest.mark.quick
def test_the_fingerprint_and_the_op_list_describe_the_new_graph(exported, merged):
    source = exported(exports.line)
    path, _ = merged(source, "--noverify")
    old, new = (tf.saved_model.experimental.read_fingerprint(str(p)) for p in (source, path))
    assert new.graph_def_program_hash != old.graph_def_program_hash
    assert new.saved_model_checksum != old.saved_model_checksum
    assert new.checkpoint_hash == old.checkpoint_hash
    listed = {op.name for op in proto(path).meta_graphs[0].meta_info_def.stripped_op_list.op}
    assert "_VarHandlesOp" in listed


def test_every_tag_set_is_merged_and_trains_and_saves(exported, merged, tmp_path):
    path, out = merged(exported(exports.tf1), "--merge=all")
    for name in ("examples", "lookup", "ragged", "serving_default", "sparse"):
        assert f"{name} [serve]: identical" in out
    assert "loss [train,cpu]: identical" in out

    server = Server(path, ["train", "cpu"])
    assert server("loss", x=[1.0]) == {"y": [20.0]}
    assert server.ops["_VarHandlesOp"] == server.ops["_ReadVariablesOp"] == 1
    session, saver = server.session, server.meta_graph.saver_def
    checkpoint = {saver.filename_tensor_name: str(tmp_path / "checkpoint")}
    session.run(saver.save_tensor_name, checkpoint)
    session.run(session.graph.get_collection("train_op"), {"x:0": [1.0]})
    assert server("loss", x=[1.0]) == {"y": [19.0]}
    session.run(saver.restore_op_name, checkpoint)
    assert server("loss", x=[1.0]) == {"y": [20.0]}


def test_two_loads_of_a_tf1_model_stay_apart(merged, tmp_path):
    def build(x, w, b):
        unlisted = [v1.Variable(0.0, name=n, collections=[], use_resource=True) for n in "pq"]
        v1.add_to_collection("legacy_init_op", v1.variables_initializer(unlisted))
        return {
            "line": exports.signature({"x": x}, w * x + b),
            "count": exports.signature({}, sum(v.assign_add(1.0) for v in unlisted)),
        }

    path, out = merged(exports.tf1_graph(tmp_path / "src", build), "--merge=all")
    assert "2 x handle: it is in no variable collection" in out
    assert stored_ops(path)["_VarHandlesOp"] == 1
    first, second = tf.saved_model.load(str(path)), tf.saved_model.load(str(path))
    first.variables[0].assign(5.0)
    assert values(first.signatures["line"](X)) == {"y": [6.0, 11.0]}
    assert values(second.signatures["line"](X)) == {"y": [3.0, 5.0]}
    assert [values(x.signatures["count"]()) for x in (first, second)] == [{"y": 2.0}] * 2


def test_a_model_whose_variables_have_devices_opens_in_both_loaders(merged, tmp_path):
    def build(x, w, b):
        with tf.device("CPU:0"):
            p, q = tf.Variable(3.0), tf.Variable(4.0)
        return {"serving_default": exports.signature({"x": x}, p * x + q)}

    path, _ = merged(exports.tf1_graph(tmp_path / "src", build), "--merge=all")
    server = Server(path)
    assert server(x=[1.0]) == {"y": [7.0]}
    assert (server.ops["_VarHandlesOp"], server.ops["Placeholder"]) == (1, 0)
    assert values(tf.saved_model.load(str(path)).signatures["serving_default"](X)) == {"y": [7, 10]}


def test_a_read_that_the_init_op_needs_does_not_wait_for_other_variables(merged, tmp_path):
    def build(x, w, b):
        late = v1.Variable(7.0, collections=["local_variables"], use_resource=True)
        read = w.read_value()
        with tf.control_dependencies([tf.debugging.assert_positive(read)]):
            v1.add_to_collection("legacy_init_op", late.assign(7.0).op)
        return {"serving_default": exports.signature({"x": x}, read * x + b + late)}

    server = Server(merged(exports.tf1_graph(tmp_path / "src", build), "--merge=all")[0])
    assert server(x=[1.0]) == {"y": [10.0]}
    assert server.ops["_ReadVariablesOp"] == server.ops["ReadVariableOp"] == 1


def test_a_read_in_a_collection_keeps_its_name(merged, tmp_path):
    def build(x, w, b):
        read = tf.raw_ops.ReadVariableOp(resource=w.handle, dtype=w.dtype)
        v1.add_to_collection("reads", read)
        return {"serving_default": exports.signature({"x": x}, read * x + b)}

    path, _ = merged(exports.tf1_graph(tmp_path / "src", build), "--merge=all", "--noverify")
    session = Server(path).session
    (read,) = session.graph.get_collection("reads")
    assert read.op.inputs[0].op.type == "_ReadVariablesOp"
    assert session.run(read) == 2.0


def test_captured_constants_keep_their_names(merged, tmp_path):
    model = tf.Module()
    model.p, model.q = tf.constant([3] * 200), tf.constant([3] * 200)
    model.call = tf.function(lambda: model.p[0] * model.q[0], [])
    tf.saved_model.save(model, str(tmp_path / "src"), model.call)
    path, _ = merged(tmp_path / "src", "--merge=all", "--noverify")
    loaded = tf.saved_model.load(str(path))
    assert loaded.call() == 9


@pytest.mark.parametrize("device_type", ["cpu", "GPU"])
@pytest.mark.parametrize("version", [1, 2])
def test_the_device_type_decides_for_unplaced_reads(merged, tmp_path, device_type, version):
    source = tmp_path / "src"
    if version == 1:
        exports.tf1_graph(source, lambda x, w, b: {"line": exports.signature({"x": x}, w * x + b)})
    else:
        exports.line(str(source))  # Its restore function asks for the CPU.
    path, _ = merged(source, f"--device_type={device_type}")
    assert stored_ops(path)["_ReadVariablesOp"] == (device_type == "GPU")


@pytest.mark.parametrize(
    ("export", "words"),
    [(exports.tf1_ref, "Ref variables"), (exports.no_variables, "no variables")],
)
def test_nothing_to_merge_is_said_plainly(exported, merged, export, words):
    path, out = merged(exported(export))
    assert proto(path) == proto(exported(export))
    assert "Nothing to merge" in out
    assert words in out
    assert "TFLite" not in out


def test_a_model_without_signatures_is_copied_only_unchecked(merged, refused, tmp_path):
    source = exports.tf1_graph(tmp_path / "src", lambda x, w, b: {})
    assert "could be tried (the model has none)" in refused("merge", source, tmp_path / "dst")
    path, out = merged(source, "--noverify")
    assert "no signatures" in out
    assert proto(path) == proto(source)


@pytest.mark.parametrize("mode", ["auto", "all"])
@pytest.mark.parametrize("export", [exports.keras3, exports.tf1])
def test_a_merged_model_merges_to_itself(exported, merged, export, mode):
    once, _ = merged(exported(export), f"--merge={mode}", "--noverify")
    twice, out = merged(once, f"--merge={mode}", "--noverify", name="twice")
    assert proto(twice) == proto(once)
    assert "the model is already merged" in out


def test_auto_can_be_followed_by_all(exported, merged):
    once, _ = merged(exported(exports.line), "--noverify")
    server = Server(merged(once, "--merge=all", name="twice")[0])
    assert server(x=[3.0]) == {"output_0": [7.0]}
    assert server.ops["_VarHandlesOp"] == server.ops["_ReadVariablesOp"] == 1


def test_functions_may_nest_deeper_than_python_recurses(cli, copied, merged):
    source = copied(exports.line)
    model = proto(source)
    graph = model.meta_graphs[0].graph_def
    (caller,) = [f for f in graph.library.function if "signature_wrapper" in f.signature.name]
    (call,) = [node for node in caller.node_def if node.op == "StatefulPartitionedCall"]
    for depth in range(1100):
        graph.library.function.append(caller)
        graph.library.function[-1].signature.name = call.attr["f"].func.name = f"level_{depth}"
    rewrite(source, model)

    path, _ = merged(source, "--merge=all", "--noverify")
    assert stored_ops(path)["_ReadVariablesOp"] == 1
    report = json.loads(cli("inspect", source, "--merge=all", "--json").out)
    (device,) = report["tag_sets"][0]["signatures"]["serving_default"].values()
    assert device["reads_merged"] == 2


def test_nested_functions_load_and_run(merged, tmp_path):
    model = tf.Module()
    model.w, model.b = tf.Variable(2.0), tf.Variable(1.0)
    call = tf.function(lambda x: model.w * x + model.b, autograph=False)
    spec = tf.TensorSpec([None], name="x")
    for _ in range(25):
        call.get_concrete_function(spec)
        call = tf.function(lambda x, inner=call: inner(x) + 1, autograph=False)
    tf.saved_model.save(model, str(tmp_path / "src"), call.get_concrete_function(spec))
    server = Server(merged(tmp_path / "src", "--merge=all")[0])
    assert server(x=[3.0]) == {"output_0": [32.0]}
    assert server.ops["_ReadVariablesOp"] == 1


def test_freezing_leaves_variables_in_a_merged_model(exported, merged):
    """The reason for the warning that the command prints."""

    def variable_ops_when_frozen(path):
        server = Server(path)
        (output,) = server.meta_graph.signature_def["serving_default"].outputs.values()
        frozen = convert_to_constants.convert_variables_to_constants_from_session_graph(
            server.session, server.meta_graph.graph_def, [output.name.split(":")[0]]
        )
        return [node.op for node in frozen.node if "Var" in node.op]

    source = exported(exports.line)
    assert not variable_ops_when_frozen(source)
    assert variable_ops_when_frozen(merged(source, "--noverify")[0])
