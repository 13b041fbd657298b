"""The nodes that the parts of a MetaGraph name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf import message

from shared_vars._tf import saved_model_internals
from shared_vars._tf.protos import NodeDef
from shared_vars._tf.saved_model_internals import (
    AssetFileDef,
    MetaGraphDef,
    SignatureDef,
    TensorInfo,
    VariableDef,
)
from shared_vars.rewrite import producer

# These hold an op for the loader to run, not something to serve.
_OP_SIGNATURES = ("__saved_model_init_op", "__saved_model_train_op")
_OP_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer", "train_op")


def label(meta_graph: MetaGraphDef) -> str:
    """Its tag set, as `saved_model_cli` takes it."""
    return ",".join(meta_graph.meta_info_def.tags)


def signatures(meta_graph: MetaGraphDef) -> dict[str, SignatureDef]:
    """The signatures to serve, in order of name."""
    found = meta_graph.signature_def
    return {name: found[name] for name in sorted(found) if name not in _OP_SIGNATURES}


def tensors(infos: Iterable[TensorInfo]) -> list[str]:
    """The names of the dense tensors behind inputs or outputs."""
    names = []
    for info in infos:
        if info.HasField("coo_sparse"):
            parts = info.coo_sparse
            names += [
                parts.indices_tensor_name,
                parts.values_tensor_name,
                parts.dense_shape_tensor_name,
            ]
        elif info.HasField("composite_tensor"):
            names += tensors(info.composite_tensor.components)
        elif info.name:
            names.append(info.name)
    return names


def assets(meta_graph: MetaGraphDef) -> list[AssetFileDef]:
    packed = _collection(meta_graph, "saved_model_assets", "any_list")
    return [*meta_graph.asset_file_def, *(AssetFileDef.FromString(x.value) for x in packed)]


def variables(meta_graph: MetaGraphDef, *collections: str) -> list[VariableDef]:
    """The variables in the given collections, or in all."""
    return [
        VariableDef.FromString(value)
        for key in collections or meta_graph.collection_def
        if saved_model_internals.collection_type(key) is VariableDef
        for value in _collection(meta_graph, key, "bytes_list")
    ]


def loader_ops(meta_graph: MetaGraphDef) -> list[str]:
    """The ops that initialize or train the model."""
    names = [x for key in _OP_COLLECTIONS for x in _collection(meta_graph, key, "node_list")]
    for key in _OP_SIGNATURES:
        if key in meta_graph.signature_def:
            names += tensors(meta_graph.signature_def[key].outputs.values())
    return names


def names(meta_graph: MetaGraphDef) -> set[str]:
    """All that may be a node's name in the collections, saver, assets and object graph."""
    found = [*_strings(meta_graph.saver_def), *loader_ops(meta_graph)]
    found += tensors(asset.tensor_info for asset in assets(meta_graph))
    found += (node.constant.operation for node in meta_graph.object_graph_def.nodes)
    for key, collection in meta_graph.collection_def.items():
        found += collection.node_list.value
        proto = saved_model_internals.collection_type(key)
        for value in collection.bytes_list.value:
            found += _strings(proto.FromString(value)) if proto else [value.decode("latin-1")]
    return set(map(producer, found))


def all_nodes(meta_graph: MetaGraphDef) -> Iterator[NodeDef]:
    """The nodes of the graph and of every function."""
    yield from meta_graph.graph_def.node
    for function in meta_graph.graph_def.library.function:
        yield from function.node_def


def _collection(meta_graph: MetaGraphDef, key: str, kind: str) -> list[Any]:
    if key not in meta_graph.collection_def:  # Indexing would add it.
        return []
    return list(getattr(meta_graph.collection_def[key], kind).value)


def _strings(value: Any) -> Iterator[str]:
    """Every string in a proto, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, message.Message):
        for _, field in value.ListFields():
            yield from _strings(field)
    elif not isinstance(value, (bytes, int, float)):
        for item in (*value, *value.values()) if hasattr(value, "values") else value:
            yield from _strings(item)
