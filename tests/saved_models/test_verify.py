"""The check that `shared-vars merge` makes before it reports success."""

import os
import re

import pytest
import tensorflow as tf

from shared_vars.saved_models import rewriting
from tests.saved_models import exports
from tests.saved_models.serving import proto, rewrite, stored_ops
from tests.support import DEVICE_TYPE

v1 = tf.compat.v1


@pytest.fixture
def sabotage(monkeypatch):
    """Has the rewrite damage each node with the given function, as a bug in it would."""
    merge_model = rewriting.merge_model

    def install(damage):
        def faulty(*args):
            model, tag_sets = merge_model(*args)
            graph = model.meta_graphs[0].graph_def
            for nodes in (graph.node, *(f.node_def for f in graph.library.function)):
                for node in nodes:
                    damage(node)
            return model, tag_sets

        monkeypatch.setattr(rewriting, "merge_model", faulty)

    return install


def swap_reads(node):
    if node.op == "_ReadVariablesOp":
        node.input.reverse()


def read_no_variable(node):
    if node.op == "_ReadVariablesOp":
        node.attr["dtypes"].list.type[0] = tf.int32.as_datatype_enum


@pytest.mark.parametrize(
    ("damage", "words"),
    [(swap_reads, "gives other outputs in signature 'serving_default'"), (read_no_variable, "bug")],
)
def test_a_wrong_result_is_not_written(exported, refused, sabotage, tmp_path, damage, words):
    sabotage(damage)
    assert words in refused("merge", exported(exports.line), tmp_path / "dst", "--merge=all")
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(DEVICE_TYPE == "CPU", reason="the check's session has one CPU device")
def test_a_variable_that_leaves_its_gpu_is_noticed(exported, refused, sabotage, tmp_path):
    def damage(node):
        if node.op == "_VarHandlesOp":
            node.device = "/device:CPU:0"

    sabotage(damage)
    line = refused("merge", exported(exports.line), tmp_path / "dst")
    assert "from /device:GPU:0 to /device:CPU:0" in line


def test_a_wrong_write_is_noticed(refused, sabotage, tmp_path):
    def build(x, w, b):
        y = w * x + b
        with tf.control_dependencies([y]), tf.control_dependencies([w.assign_add(1.0).op]):
            return {"step": exports.signature({"x": x}, tf.identity(y))}

    sabotage(lambda node: setattr(node, "op", node.op.replace("AssignAdd", "AssignSub")))
    source = exports.tf1_graph(tmp_path / "src", build)
    assert "other outputs in signature 'step'" in refused("merge", source, tmp_path / "dst")


def test_a_random_signature_that_fails_in_the_copy_is_noticed(refused, sabotage, tmp_path):
    def build(x, w, b):
        with tf.control_dependencies([tf.Assert(tf.reduce_all(x < 1), [x])]):
            noisy = tf.random.normal([8]) * w
        return {
            "fine": exports.signature({"x": x}, w * x + b),
            "random": exports.signature({"x": x}, noisy),
        }

    sabotage(lambda node: setattr(node, "op", node.op.replace("Less", "Greater")))
    source = exports.tf1_graph(tmp_path / "src", build)
    assert re.search("fails .* in signature 'random'", refused("merge", source, tmp_path / "dst"))


def test_a_result_that_only_a_session_opens_is_not_written(exported, refused, sabotage, tmp_path):
    def damage(node):
        if node.op == "NoOp":
            node.attr["_unused"].func.name = "absent"

    sabotage(damage)
    assert "tf.saved_model.load" in refused("merge", exported(exports.line), tmp_path / "dst")


def test_signatures_that_cannot_be_tried_are_named(merged, tmp_path, monkeypatch):
    def build(x, w, b):
        name, variant = v1.placeholder(tf.string, []), v1.placeholder(tf.variant, [])
        with tf.control_dependencies([tf.io.write_file(name, "text")]):
            written = w * b
        with tf.control_dependencies([tf.debugging.assert_negative(x)]):
            picky = w * x
        with tf.control_dependencies([tf.print(x, output_stream=f"file://{tmp_path}/log")]):
            logged = w * x
        image = v1.placeholder(tf.float32, [None, None, None, 1])
        return {
            "logs": exports.signature({"x": x}, logged),
            "fine": exports.signature({"x": x}, w * x + b),
            "image": exports.signature({"x": image}, tf.nn.avg_pool2d(image * w, 9, 1, "VALID")),
            "picky": exports.signature({"x": x}, picky),
            "random": exports.signature({}, tf.random.normal([8]) * w),
            "variant": exports.signature({"x": variant}, tf.identity(variant)),
            "writes": exports.signature({"name": name}, written),
        }

    monkeypatch.chdir(tmp_path)
    _, out = merged(exports.tf1_graph(tmp_path / "src", build))
    tried, untried = out.split("Not tried:")
    assert "fine: identical\n  image: identical" in tried
    assert re.search("picky: the source rejects made-up inputs: .*assertion failed", untried)
    assert "random: the source's own outputs change from run to run" in untried
    assert "variant: it takes a variant tensor" in untried
    assert "writes: it acts outside the model (WriteFile)" in untried
    assert "logs: it acts outside the model (PrintV2)" in untried
    assert sorted(os.listdir(tmp_path)) == ["dst", "src"]


def test_nothing_is_written_if_no_signature_can_be_tried(merged, refused, tmp_path):
    def build(x, w, b):
        return {
            "empty": exports.signature({"x": x}, tf.where(w * x > 100)),
            "nan": exports.signature({"x": x}, w * tf.math.log(x - 5) + b),
            "random": exports.signature({}, tf.random.normal([8]) * w + b),
            "silent": v1.saved_model.build_signature_def(),
        }

    source = exports.tf1_graph(tmp_path / "src", build)
    line = refused("merge", source, tmp_path / "new/dst")
    assert "random: the source's own outputs change from run to run" in line
    assert "silent: it has no outputs" in line
    for name in ("empty", "nan"):
        assert f"{name}: the source's outputs are empty or not finite" in line
    assert "--noverify" in line
    assert os.listdir(tmp_path) == ["src"]
    assert stored_ops(merged(source, "--noverify")[0])["_VarHandlesOp"] == 1


def with_custom_op(source):
    model = proto(source)
    for node in model.meta_graphs[0].graph_def.node:
        node.op = node.op.replace("AddV2", "CustomAdd")
    rewrite(source, model)
    return source


def test_custom_ops_need_the_check_switched_off(merged, refused, tmp_path):
    source = exports.tf1_graph(
        tmp_path / "src", lambda x, w, b: {"line": exports.signature({"x": x}, w * x + b)}
    )
    line = refused("merge", with_custom_op(source), tmp_path / "dst")
    assert "CustomAdd" in line
    assert "--noverify" in line
    path, out = merged(source, "--noverify", "--device_type=GPU")
    assert "not loaded or compared" in out
    assert stored_ops(path)["_VarHandlesOp"] == stored_ops(path)["CustomAdd"] == 1


def test_a_tag_set_that_does_not_load_here_is_named(copied, merged):
    _, out = merged(with_custom_op(copied(exports.tf1)))
    tried, untried = out.split("Not tried:")
    assert "loss [train,cpu]: identical" in tried
    assert "serving_default [serve]: the source does not load here" in untried
