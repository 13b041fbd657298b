"""The protos of a SavedModel, and the objects that TensorFlow restores from one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import (
    AssetFileDef,
    MetaGraphDef,
    SignatureDef,
    TensorInfo,
)
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.struct_pb2 import StructuredValue
from tensorflow.python.framework import ops
from tensorflow.python.saved_model import function_deserialization, nested_structure_coder
from tensorflow.python.saved_model.pywrap_saved_model import fingerprinting
from tensorflow.python.trackable import base, resource

__all__ = [
    "AssetFileDef",
    "MetaGraphDef",
    "SavedModel",
    "SignatureDef",
    "TensorInfo",
    "VariableDef",
]


def collection_type(key: str) -> Any:
    """The proto class in which a collection's items are serialized, or None."""
    return ops.get_collection_proto_type(key)


def type_spec(info: TensorInfo) -> tf.TypeSpec:
    """The spec of a composite input or output."""
    value = StructuredValue(type_spec_value=info.composite_tensor.type_spec)
    return nested_structure_coder.decode_proto(value)


def fingerprint(directory: str) -> bytes:
    """The contents of `fingerprint.pb` for the model in a directory."""
    return fingerprinting.CreateFingerprintDef(directory)


def restored_functions(root: Any) -> Iterator[Any]:
    """The tf.functions and concrete functions that a user can reach from a loaded object."""
    seen = {id(root): root}
    stack = [root]
    while stack:
        item = stack.pop()
        if isinstance(
            item,
            (function_deserialization.RestoredFunction, tf.types.experimental.ConcreteFunction),
        ):
            yield item
        for child in _children(item):
            if id(child) not in seen:
                seen[id(child)] = child
                stack.append(child)


def _children(item: Any) -> Iterable[Any]:
    if isinstance(item, function_deserialization.RestoredFunction):
        return item.concrete_functions
    if isinstance(item, (tf.Variable, tf.types.experimental.Callable)):
        return ()
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, (list, tuple)):
        return item
    if isinstance(item, resource.CapturableResource):
        # Its private functions create and destroy it, the latter perhaps while Python exits.
        return [value for name, value in vars(item).items() if not name.startswith("_")]
    return vars(item).values() if isinstance(item, base.Trackable) else ()
