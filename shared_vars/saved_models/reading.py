"""Parses a SavedModel and checks that it is whole, without loading its variables."""

from __future__ import annotations

import codecs
import collections
import dataclasses
import math
import os
import pathlib
import re

import tensorflow as tf
from google.protobuf import message, text_format

from shared_vars._tf.saved_model_internals import MetaGraphDef, SavedModel
from shared_vars.rewrite import HANDLES_OP, producer
from shared_vars.saved_models import locating, references
from shared_vars.saved_models.errors import SavedModelError, one_line

LARGEST_GRAPH = 2**31 - 1  # Bytes. Protobuf parses no longer message.

_VARIABLE_OPS = frozenset({"Variable", "VariableV2", "VarHandleOp", HANDLES_OP})
_SHARD = re.compile(r"variables\.data-\d+-of-(\d+)")
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclasses.dataclass(frozen=True)
class SourceModel:
    """A SavedModel on disk.

    Attributes:
        file: The path of its graph.
        proto: What that file holds.
        has_byte_order_mark: Whether the file is text with one, which TensorFlow cannot parse.
    """

    file: str
    proto: SavedModel
    has_byte_order_mark: bool

    @property
    def directory(self) -> str:
        return os.path.dirname(self.file)


def read(path: locating.Path) -> SourceModel:
    """Reads the model at `path`, or raises a SavedModelError that says what is wrong with it."""
    try:
        source = _parse(locating.graph_file(path))
        for meta_graph in source.proto.meta_graphs:
            _check_graph(source.file, meta_graph)
            _check_devices(source.file, meta_graph)
        if any(map(_restores_variables, source.proto.meta_graphs)):
            _check_variables(os.path.join(source.directory, "variables"))
    except tf.errors.OpError as error:
        raise SavedModelError(f"Cannot read {os.fsdecode(path)}: {one_line(error)}.") from error
    return source


def asset_files(source: SourceModel) -> list[pathlib.Path]:
    """The assets that a model's graphs name, relative to its directory."""
    names = {x.filename for graph in source.proto.meta_graphs for x in references.assets(graph)}
    return sorted({pathlib.Path("assets", name) for name in names} - {pathlib.Path("assets")})


def variable_files(source: SourceModel) -> list[pathlib.Path]:
    """The files from which a local model is restored, relative to its directory."""
    directory = pathlib.Path(source.directory, "variables")
    if not directory.is_dir() or not any(
        graph.HasField("saver_def") or graph.HasField("object_graph_def")
        for graph in source.proto.meta_graphs
    ):
        return []
    shards = [found for found in map(_SHARD.fullmatch, os.listdir(directory)) if found]
    present = collections.Counter(int(found[1]) for found in shards)
    # Only a complete set can be restored. Any other shard is left over from an earlier export.
    complete = [found[0] for found in shards if present[int(found[1])] >= int(found[1])]
    return [pathlib.Path("variables", name) for name in ("variables.index", *complete)]


def missing_assets(source: SourceModel) -> list[str]:
    """The asset files that a model lists and lacks. It may well load without them."""
    files = (os.path.join(source.directory, file) for file in asset_files(source))
    return [file for file in files if not tf.io.gfile.exists(file)]


def too_large(what: str) -> SavedModelError:
    return SavedModelError(
        f"{what} is past protobuf's limit of 2 GiB. "
        "Export the model with its large constants as variables, which have no limit."
    )


def _parse(file: str) -> SourceModel:
    name = os.path.basename(file)
    if name == locating.CHUNKED:
        raise too_large(f"{file} is in chunks, the format for a graph that")
    if name == locating.BINARY and tf.io.gfile.stat(file).length > LARGEST_GRAPH:
        raise too_large(file)
    with tf.io.gfile.GFile(file, "rb") as stream:
        data = stream.read()
    if not data:
        raise SavedModelError(f"{file} is empty. Copy or export the model again.")
    if data.startswith(b"version https://git-lfs"):
        raise SavedModelError(f"{file} is a Git LFS pointer. Fetch the model with `git lfs pull`.")

    proto, encoding = SavedModel(), None
    try:
        if name == locating.BINARY:
            proto.ParseFromString(data)
        else:
            encoding = next((x for mark, x in _MARKS.items() if data.startswith(mark)), None)
            text_format.Parse(re.sub(r"\r\n?", "\n", data.decode(encoding or "utf-8")), proto)
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise SavedModelError(
            f"{file} is truncated, or is not a SavedModel: {one_line(error)}."
        ) from error
    if not proto.meta_graphs or not all(x.HasField("graph_def") for x in proto.meta_graphs):
        raise SavedModelError(
            f"{file} is truncated, or is not a SavedModel: it holds no MetaGraph. "
            "For a bare GraphDef, use shared_vars.merge_graph."
        )
    return SourceModel(file, proto, has_byte_order_mark=encoding is not None)


def _check_graph(file: str, meta_graph: MetaGraphDef) -> None:
    nodes: set[str] = set()
    for node in meta_graph.graph_def.node:
        if node.name in nodes:
            raise SavedModelError(f"{file} is damaged: it has two nodes named {node.name!r}.")
        nodes.add(node.name)
    users = [(f"node {node.name!r}", node.input) for node in meta_graph.graph_def.node]
    for name, signature in references.signatures(meta_graph).items():
        tensors = references.tensors([*signature.inputs.values(), *signature.outputs.values()])
        users.append((f"signature {name!r}", tensors))
    for user, tensors in users:
        for tensor in tensors:
            if producer(tensor) not in nodes:
                raise SavedModelError(
                    f"{file} is damaged: {user} uses {tensor!r}, which is not in the graph."
                )


def _check_devices(file: str, meta_graph: MetaGraphDef) -> None:
    for device in {node.device for node in references.all_nodes(meta_graph)}:
        try:
            tf.DeviceSpec.from_string(device)
        except ValueError as error:
            raise SavedModelError(f"{file} is damaged: {device!r} is not a device.") from error


def _restores_variables(meta_graph: MetaGraphDef) -> bool:
    return meta_graph.HasField("object_graph_def") or (
        meta_graph.HasField("saver_def")
        and any(node.op in _VARIABLE_OPS for node in meta_graph.graph_def.node)
    )


def _check_variables(directory: str) -> None:
    names = tf.io.gfile.listdir(directory) if tf.io.gfile.isdir(directory) else []
    count = min((int(found[1]) for found in map(_SHARD.fullmatch, names) if found), default=1)
    shards = [f"variables.data-{at:05}-of-{count:05}" for at in range(count)]
    for name in ("variables.index", *shards):
        if name not in names:
            raise SavedModelError(
                f"The model's variables are missing: there is no {os.path.join(directory, name)}. "
                "Copy the whole directory, or export the model again."
            )
    try:
        index = tf.train.load_checkpoint(os.path.join(directory, "variables"))
    except (tf.errors.OpError, ValueError) as error:
        locating.check_restorable(directory)
        raise SavedModelError(
            f"Cannot read the variables in {directory}: {one_line(error)}."
        ) from error
    shapes = index.get_variable_to_shape_map()
    least = sum(
        math.prod(shapes[name]) * dtype.size
        for name, dtype in index.get_variable_to_dtype_map().items()
        if dtype.is_floating or dtype.is_integer
    )
    size = sum(tf.io.gfile.stat(os.path.join(directory, name)).length for name in shards)
    if size < least:
        raise SavedModelError(
            f"The variables in {directory} are truncated: their files hold {size:,} bytes of at "
            f"least {least:,}. Copy or export the model again."
        )
