"""What a model saves appears whole or not at all."""

import os
import stat
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shared_vars
from shared_vars.workers import files
from shared_vars.workers.peers import peers_of
from tests.multi_worker.support import assert_close, data, error_of, make_model

X, _ = data(4)


def with_weights(path, library=keras):
    model = make_model(1, library)
    model.load_weights(path)
    return model


# By its path: how to save a model, and how to load it.
FORMATS = {
    "model.keras": (lambda model, path: model.save(path), keras.saving.load_model),
    "model.h5": (lambda model, path: model.save(filepath=path), keras.saving.load_model),
    "unzipped": (lambda model, path: model.save(path, zipped=False), keras.saving.load_model),
    "a.weights.h5": (lambda model, path: model.save_weights(path), with_weights),
    "b.weights.json": (lambda model, path: model.save_weights(path, True, 2e-7), with_weights),
    "exported": (
        lambda model, path: model.export(path),
        keras.layers.TFSMLayer,
    ),
}

LEGACY_FORMATS = {
    "legacy.h5": ("save", tf_keras.models.load_model),
    "legacy": ("save", tf_keras.models.load_model),
    "legacy_weights.h5": ("save_weights", lambda path: with_weights(path, tf_keras)),
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def worker(rank, folder):
    strategy, folder = shared_vars.MultiWorkerMirroredStrategy(), Path(folder)
    with strategy.scope():
        inputs = keras.Input((4,))
        model = make_model(rank)
        uncompiled = keras.Model(inputs, model(inputs))
        legacy = make_model(rank, tf_keras)
        legacy.set_weights(model.get_weights())
        legacy.compile("sgd", "mse")

    def meet():
        peers_of(strategy).exchange("meeting", None, "meeting", patient=True)

    found = {"expected": model(X).numpy()}
    for name, (save, load) in FORMATS.items():
        for _ in range(2):  # To a new path, and to one that exists.
            meet()
            save(model, folder / name)
        meet()
        found[name] = np.asarray(load(str(folder / name))(X))
    for name, (method, load) in LEGACY_FORMATS.items():
        getattr(legacy, method)(folder / name)
        meet()
        found[name] = np.asarray(load(str(folder / name))(X))

    meet()
    before = contents(folder)
    model.layers[0].bias.assign_add(tf.ones(6))
    # The last layer fails when the others have been written.
    with mock.patch.object(
        keras.layers.Dense, "save_own_variables", side_effect=[0, 0, OSError] * 3
    ):
        found["errors"] = [
            error_of(lambda: uncompiled.save(folder / "model.keras")),
            error_of(lambda: uncompiled.save(folder / "unzipped", zipped=False)),
            error_of(lambda: uncompiled.save_weights(folder / "new.weights.h5")),
        ]
    with mock.patch("h5py.Group.create_dataset", side_effect=OSError):
        found["errors"].append(error_of(lambda: legacy.save(folder / "legacy.h5")))
    with mock.patch("builtins.input", return_value="n"):
        model.save(folder / "model.keras", overwrite=False)
    meet()
    found["unchanged"] = contents(folder) == before
    found["hidden"] = list(folder.rglob(".*"))
    return found


@pytest.fixture(scope="module")
def results(run_cluster, tmp_path_factory):
    return run_cluster(worker, folder=str(tmp_path_factory.mktemp("saved")))


@pytest.mark.parametrize("name", [*FORMATS, *LEGACY_FORMATS])
def test_all_workers_save_to_one_path(results, name):
    for found in results:
        assert_close([found[name]], [found["expected"]])


def test_a_save_that_fails_or_is_declined_changes_nothing(results):
    for found in results:
        assert [kind for kind, _ in found["errors"]] == ["OSError"] * 4
        assert found["unchanged"]
        assert found["hidden"] == []


def write_folder(path, text):
    with files.staged(path, 0) as partial:
        Path(partial, "variables").mkdir(parents=True)
        Path(partial, "variables", text).write_text(text)
        Path(partial, "saved_model.pb").write_text(text)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_keeps_its_other_files(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:  # As on NFS.
        monkeypatch.setattr(files, "_exchanged", lambda *_: False)
    write_folder(tmp_path / "new/model", "old")
    monkeypatch.chdir(tmp_path / "new/model")
    Path("notes").write_text("mine")
    write_folder(".", "new")
    found = {str(path): text for path, text in contents(Path()).items()}
    assert found == {"notes": b"mine", "saved_model.pb": b"new", "variables/new": b"new"}


def test_a_file_keeps_its_links_and_its_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link.keras").symlink_to("real")
    files.write(str(tmp_path / "link.keras"), b"new", 0)
    assert (tmp_path / "link.keras").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o600


def test_a_worker_removes_only_what_it_has_left_behind_itself(tmp_path):
    killed = [files.staged(tmp_path / "file", rank) for rank in (0, 1)]
    own, other = (Path(each.__enter__()).parent for each in killed)
    files.write(str(tmp_path / "file"), b"", 0)
    assert (own.exists(), other.exists()) == (False, True)


def test_a_url_gets_its_files_only_once_all_are_written(tmp_path):
    url = f"file://{tmp_path}/model"
    write_folder(url, "old")
    with pytest.raises(KeyError), files.staged(url, 0) as partial:
        os.mkdir(partial)
        Path(partial, "saved_model.pb").write_text("half")
        raise KeyError
    model = tmp_path / "model"
    assert contents(tmp_path) == {model / "saved_model.pb": b"old", model / "variables/old": b"old"}
