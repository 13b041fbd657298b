"""Paths and files that are not what the commands expect, and those that only look odd."""

import os
import shutil

import keras
import pytest
import tensorflow as tf

from shared_vars.saved_models import reading
from tests.saved_models import exports
from tests.saved_models.serving import Server, files, proto, rewrite

DATA, INDEX = "variables/variables.data-00000-of-00001", "variables/variables.index"


@pytest.fixture
def rejected(refused, tmp_path):
    """The line with which both commands refuse a source. They must leave nothing behind."""

    def run(source):
        before = sorted(tmp_path.rglob("*"))
        line = refused("merge", source, tmp_path / "dst")
        assert refused("inspect", source) == line
        assert sorted(tmp_path.rglob("*")) == before
        return line

    return run


def assert_serves_merged(path):
    server = Server(path)
    assert server(x=[3.0]) == {"output_0": [7.0]}
    assert server.ops["_VarHandlesOp"] == 1


def test_paths_with_no_model(rejected, tmp_path):
    assert rejected(tmp_path / "absent") == f"shared-vars: {tmp_path}/absent does not exist."
    assert "it has no saved_model.pb" in rejected(tmp_path)
    assert "path is empty" in rejected("")


@pytest.mark.parametrize(
    ("name", "words"),
    [("frozen.pb", "merge_graph"), ("model.tar.gz", "Unpack"), ("notes.txt", "not a SavedModel")],
)
def test_other_files(rejected, tmp_path, name, words):
    (tmp_path / name).touch()
    assert words in rejected(tmp_path / name)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda model: b"", "is empty"),
        (lambda model: model.SerializeToString()[:2], "is truncated"),
        (lambda model: model.SerializeToString()[:1000], "is truncated"),
        (lambda model: model.SerializeToString()[:-1], "is truncated"),
        (lambda model: model.meta_graphs[0].graph_def.SerializeToString(), "not a SavedModel"),
        (lambda model: model.meta_graphs[0].SerializeToString(), "not a SavedModel"),
        (lambda model: b"<!DOCTYPE html><title>404</title>", "not a SavedModel"),
        (lambda model: b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_a_truncated_or_foreign_graph(copied, rejected, damage, words):
    source = copied(exports.line)
    (source / "saved_model.pb").write_bytes(damage(proto(source)))
    assert words in rejected(source)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda meta: meta.graph_def.node.add(name="w"), "two nodes named 'w'"),
        (lambda meta: meta.graph_def.node.add(name="a", input=["gone:1"]), "'a' uses 'gone:1'"),
        (lambda meta: meta.graph_def.node.add(name="a", device="/gpu:one"), "not a device"),
        (lambda meta: setattr(meta.signature_def["s"].outputs["y"], "name", "y:0"), "'s' uses"),
    ],
)
def test_a_damaged_graph(copied, rejected, damage, words):
    source = copied(exports.line)
    model = proto(source)
    damage(model.meta_graphs[0])
    rewrite(source, model)
    assert words in rejected(source)


@pytest.mark.parametrize("export", [exports.line, exports.tf1_ref])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: shutil.rmtree(path / "variables"), "variables are missing"),
        (lambda path: os.remove(path / INDEX), INDEX),
        (lambda path: os.remove(path / DATA), DATA),
        (lambda path: os.truncate(path / DATA, 3), "truncated"),
        (lambda path: os.truncate(path / INDEX, 60), "Cannot read the variables"),
    ],
)
def test_missing_variables(copied, rejected, export, damage, words):
    source = copied(export)
    damage(source)
    assert words in rejected(source)


def test_keras_files_and_checkpoints_are_told_how_to_export(rejected, tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    for name in ("model.keras", "model.h5"):
        model.save(tmp_path / name)
        assert "keras.models.load_model(path).export(" in rejected(tmp_path / name)
    assert "model.h5 is a Keras file" in rejected(tmp_path)
    model.save_weights(tmp_path / "model.weights.h5")
    prefix = tf.train.Checkpoint(w=tf.Variable(1.0)).save(tmp_path / "run/ckpt")
    for path in (tmp_path / "model.weights.h5", tmp_path / "run", prefix, f"{prefix}.index"):
        assert "weights but no graph" in rejected(path)
        assert "tf.saved_model.save(" in rejected(path)


def test_a_graph_past_2_gib(copied, rejected):
    source = copied(exports.line)
    os.truncate(source / "saved_model.pb", 2**31)  # A sparse file.
    assert "2 GiB" in rejected(source)
    os.truncate(source / "saved_model.pb", 1)
    os.rename(source / "saved_model.pb", source / "saved_model.cpb")
    assert "2 GiB" in rejected(source)


def test_a_graph_that_merging_takes_past_the_limit(exported, refused, tmp_path, monkeypatch):
    source = exported(exports.line)
    monkeypatch.setattr(reading, "LARGEST_GRAPH", (source / "saved_model.pb").stat().st_size)
    assert "The merged graph is past" in refused("merge", source, tmp_path / "dst")
    assert not os.listdir(tmp_path)


def test_destinations_that_are_taken(copied, refused, tmp_path):
    source = copied(exports.line, "versions/1")
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    (tmp_path / "link").symlink_to(source)
    before = files(tmp_path), sorted(tmp_path.rglob("*"))
    for name in ("empty", "file", "file/", "dangling", "versions/1"):
        assert "already exists" in refused("merge", source, f"{tmp_path}/{name}")
    for given, name in [
        (source, "versions/1/merged"),
        (source / "saved_model.pb", "versions/1/variables/a/b"),
        (source, "link/merged"),
        (source.parent, "versions/2"),
    ]:
        assert "lies inside" in refused("merge", given, tmp_path / name)
    assert "Cannot write" in refused("merge", source, tmp_path / "file/merged")
    assert "not a local path" in refused("merge", source, "ram://merged")
    assert (files(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_versions(copied, merged, rejected, tmp_path):
    copied(exports.line, "models/line/0009")
    (tmp_path / "models/line/README").touch()
    (tmp_path / "models/line/11").mkdir()
    path, _ = merged(tmp_path / "models/line", name="serving/line/1")
    assert_serves_merged(path)
    copied(exports.line, "models/line/10")
    assert "holds 2 versions: 0009, 10." in rejected(tmp_path / "models/line")
    copied(exports.line, "models/other")
    assert "holds some: other" in rejected(tmp_path / "models")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_graphs_as_editors_save_them(copied, merged, encoding, newline):
    source = copied(exports.line)
    text = f"# Modèle\n{proto(source)}".replace("\n", newline)
    (source / "saved_model.pbtxt").write_bytes(text.encode(encoding))
    (source / "saved_model.pb").unlink()
    path, out = merged(source)
    assert_serves_merged(path)
    assert "serving_default: identical" in out
    assert not (path / "saved_model.pbtxt").exists()


def test_a_truncated_text_graph(copied, rejected):
    source = copied(exports.line)
    (source / "saved_model.pbtxt").write_text(str(proto(source))[:5000])
    (source / "saved_model.pb").unlink()
    assert "is truncated" in rejected(source)


def test_the_graph_file_itself_and_relative_paths(cli, copied, monkeypatch, tmp_path):
    monkeypatch.chdir(copied(exports.line))
    assert cli("merge", "saved_model.pb", "../dst/").status == 0
    assert_serves_merged(tmp_path / "dst")


def test_a_read_only_source_with_spaces_and_accents(copied, merged):
    source = copied(exports.line, "mon modèle 日本")
    for path in (*source.rglob("*"), source):
        path.chmod(0o555)
    path, _ = merged(source, name="déjà fusionné")
    assert_serves_merged(path)
    assert all(x.stat().st_mode & 0o200 for x in (path, *path.rglob("*")))


def test_square_brackets_defeat_tensorflow_and_are_named(copied, exported, refused, tmp_path):
    source = copied(exports.line, "model[1]")
    with pytest.raises((OSError, ValueError, tf.errors.OpError)):
        tf.saved_model.load(str(source))
    assert "takes [1] for a pattern" in refused("inspect", source)
    assert "takes [2] for a pattern" in refused("merge", exported(exports.line), tmp_path / "[2]")


def test_a_part_of_a_model(exported, rejected):
    source = exported(exports.line)
    assert f"Name {source} itself" in rejected(source / "variables")


def test_a_missing_asset_is_named(copied, merged, refused, tmp_path):
    source = copied(exports.stateful)
    (source / "assets/vocabulary.txt").unlink()
    assert "vocabulary.txt" in refused("merge", source, tmp_path / "dst")
    assert "an asset that it does not have" in merged(source, "--noverify")[1]
