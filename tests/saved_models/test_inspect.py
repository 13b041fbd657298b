"""`shared-vars inspect`."""

import json

import tensorflow as tf

from tests.saved_models import exports
from tests.saved_models.serving import files


def test_each_signature_has_its_own_table(cli, exported):
    source = exported(exports.stateful)
    before = files(source)
    status, out, _ = cli("inspect", source)
    assert status == 0
    bump, score = out.split("Signature ")[1:]
    assert bump.startswith("bump: 2 resource variables")
    assert score.startswith("serving_default: 2 resource variables")
    assert "2 of 2" in score
    assert "a CPU would gain nothing" in score
    assert "__saved_model_init_op" not in out
    assert files(source) == before


def test_json_lists_variables_by_device(cli, tmp_path):
    def build(x, w, b):
        with tf.device("GPU:1"):
            p, q = tf.Variable(1.0, name="p"), tf.Variable(1.0, name="q")
        return {
            "near": exports.signature({"x": x}, w * x),
            "both": exports.signature({"x": x}, b * x + p * q),
        }

    source = exports.tf1_graph(tmp_path / "src", build)
    report = json.loads(cli("inspect", source, "--json").out)
    assert (report["path"], report["merge"], report["device_type"]) == (str(source), "auto", "CPU")
    (tag_set,) = report["tag_sets"]
    assert (tag_set["tags"], tag_set["would_change"]) == (["serve"], True)
    near, both = (tag_set["signatures"][name] for name in ("near", "both"))
    assert {name: x["variables"] for name, x in near.items()} == {"unplaced": ["w"]}
    assert both["unplaced"]["variables"] == ["b"]
    assert [*both["unplaced"]["skipped"]] == [
        "read: keeping its rounding takes an op, so a CPU would gain nothing"
    ]
    gpu = both["/device:GPU:1"]
    assert gpu["variables"] == ["p", "q"]
    assert [gpu[key] for key in ("handles", "handles_merged", "reads", "reads_merged")] == [2] * 4


def test_every_tag_set_is_shown(cli, exported):
    serve, train = cli("inspect", exported(exports.tf1_ref)).out.split("Tag set ")[1:]
    assert serve.startswith("serve\n  Nothing to merge.\n  Ref variables")
    assert train.startswith("train,cpu\n")
    assert "Signature loss: 0 resource variables" in train
