"""Finds the SavedModel that a path means, or says what is there instead."""

from __future__ import annotations

import os
import re
from typing import Union

import tensorflow as tf

from shared_vars.saved_models.errors import SavedModelError

Path = Union[str, bytes, os.PathLike]

BINARY, TEXT, CHUNKED = GRAPH_FILES = "saved_model.pb", "saved_model.pbtxt", "saved_model.cpb"

_EXPORT_KERAS = 'Export it first: keras.models.load_model(path).export("model_dir").'
_EXPORT_WEIGHTS = (
    "It has weights but no graph: build the model, restore them, and export it with "
    'model.export("model_dir") or tf.saved_model.save(model, "model_dir").'
)
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz")


def as_text(path: Path) -> str:
    """A path as a string, with `~` expanded."""
    text = os.path.expanduser(os.fsdecode(path))
    if not text:
        raise SavedModelError("The path is empty.")
    return text


def graph_file(path: Path) -> str:
    """The file with the graph, given it, its directory, or a folder with one numbered version."""
    path = as_text(path)
    if not tf.io.gfile.exists(path):
        if tf.io.gfile.exists(path + ".index"):
            raise SavedModelError(f"{path} is a checkpoint, not a SavedModel. {_EXPORT_WEIGHTS}")
        raise SavedModelError(f"{path} does not exist.")
    if not tf.io.gfile.isdir(path):
        if os.path.basename(path) not in GRAPH_FILES:
            raise SavedModelError(f"{path} {_describe_file(path)}")
        path = os.path.dirname(path) or os.curdir
    if found := _graph_file_in(path):
        return found

    parent, leaf = os.path.split(path.rstrip("/"))
    if leaf in ("variables", "assets") and _graph_file_in(parent or os.curdir):
        raise SavedModelError(f"{path} is part of a SavedModel. Name {parent or os.curdir} itself.")

    names = sorted(name.rstrip("/") for name in tf.io.gfile.listdir(path))
    models = {name: file for name in names if (file := _graph_file_in(_join(path, name)))}
    versions = sorted((name for name in models if name.isdecimal()), key=int)
    if len(versions) == 1:
        return models[versions[0]]
    if versions:
        raise SavedModelError(
            f"{path} holds {len(versions)} versions: {', '.join(versions)}. "
            f"Name one, such as {_join(path, versions[-1])}."
        )
    if models:
        raise SavedModelError(
            f"{path} is not a SavedModel, but holds some: {', '.join(models)}. Name one of them."
        )
    raise SavedModelError(f"{path} {_describe_directory(names)}")


def check_restorable(path: str) -> None:
    """Raises for a path from which TensorFlow could not restore variables."""
    if brackets := re.search(r"\[[^/]+\]", path):
        raise SavedModelError(
            f"TensorFlow cannot restore variables from {path}, because it takes {brackets[0]} "
            "for a pattern. Use a path without square brackets."
        )


def _join(directory: str, name: str) -> str:
    return str(tf.io.gfile.join(directory, name))


def _graph_file_in(directory: str) -> str | None:
    """The first of the graph files, in the order in which TensorFlow looks for them."""
    files = (_join(directory, name) for name in GRAPH_FILES)
    return next(filter(tf.io.gfile.exists, files), None)


def _describe_file(path: str) -> str:
    name = os.path.basename(path).lower()
    if name.endswith(".weights.h5"):
        return f"is a Keras weights file, not a SavedModel. {_EXPORT_WEIGHTS}"
    if name.endswith((".keras", ".h5", ".hdf5")):
        return f"is a Keras file, not a SavedModel. {_EXPORT_KERAS}"
    if name == "checkpoint" or name.endswith((".index", ".ckpt", ".meta")) or ".data-0" in name:
        return f"is part of a checkpoint, not a SavedModel. {_EXPORT_WEIGHTS}"
    if name.endswith(_ARCHIVES):
        return "is an archive. Unpack it, and name the directory that holds saved_model.pb."
    if name.endswith((".pb", ".pbtxt")):
        return (
            f"is not a SavedModel's graph, which is named {BINARY} or {TEXT}. "
            "For a bare GraphDef, use shared_vars.merge_graph."
        )
    return f"is not a SavedModel. Name the directory that holds {BINARY}."


def _describe_directory(names: list[str]) -> str:
    if "config.json" in names and "model.weights.h5" in names:
        return f"is a Keras model, not a SavedModel. {_EXPORT_KERAS}"
    if "checkpoint" in names or any(name.endswith(".index") for name in names):
        return f"holds a checkpoint, not a SavedModel. {_EXPORT_WEIGHTS}"
    for name in names:
        if name.lower().endswith((".keras", ".h5", ".hdf5")):
            return f"has no {BINARY}, and {name} {_describe_file(name)}"
    return f"is not a SavedModel: it has no {BINARY} or {TEXT}."
