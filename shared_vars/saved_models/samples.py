"""Makes up inputs for a signature, from its dtypes and shapes and the ops that parse them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import saved_model_internals
from shared_vars._tf.protos import NodeDef
from shared_vars._tf.saved_model_internals import SignatureDef, TensorInfo
from shared_vars.rewrite import GraphView, producer
from shared_vars.saved_models import references

Feed = dict[str, Any]

# Sizes to try for an unknown first dimension, and for other unknown ones.
_SIZES = ((2, 3), (1, 1), (1, 64))


class UnsupportedInputError(Exception):
    """No value can be made up for an input."""


def feeds(signature: SignatureDef, nodes: Iterable[tuple[GraphView, NodeDef]]) -> Iterator[Feed]:
    """Inputs to try until the signature accepts some. `nodes` are those that it runs."""
    example = _example(nodes)
    for sizes in _SIZES:
        maker = _Maker(sizes, b"1" if example is None else example)
        feed: Feed = {}
        for _, info in sorted(signature.inputs.items()):
            feed.update(zip(references.tensors([info]), maker.values(info)))
        yield feed


class _Maker:
    def __init__(self, sizes: tuple[int, int], string: bytes) -> None:
        self._sizes = sizes
        self._string = string
        self._random = np.random.default_rng(0)

    def values(self, info: TensorInfo) -> list[Any]:
        """A value for each of the dense tensors behind an input."""
        if info.HasField("composite_tensor"):
            spec = saved_model_internals.type_spec(info)
        else:
            kind = tf.SparseTensorSpec if info.HasField("coo_sparse") else tf.TensorSpec
            if not info.dtype:
                raise UnsupportedInputError("it does not give the dtype of an input")
            spec = kind(tf.TensorShape(info.tensor_shape), tf.as_dtype(info.dtype))
        if not isinstance(spec, (tf.TensorSpec, tf.SparseTensorSpec, tf.RaggedTensorSpec)):
            raise UnsupportedInputError(f"it takes a {type(spec).__name__}")
        dense = self._dense(spec.shape, spec.dtype)
        if isinstance(spec, tf.TensorSpec):
            return [dense]
        if isinstance(spec, tf.SparseTensorSpec):
            return [np.argwhere(np.ones(dense.shape)), dense.ravel(), np.array(dense.shape)]
        rank = spec.ragged_rank
        splits = [np.arange(math.prod(dense.shape[:at]) + 1) for at in range(1, rank + 1)]
        flat = dense.reshape(-1, *dense.shape[rank + 1 :])
        return [flat, *(rows * size for rows, size in zip(splits, dense.shape[1:]))]

    def _dense(self, shape: tf.TensorShape, dtype: tf.DType) -> Any:
        dims = [None] if shape.rank is None else shape.as_list()
        sizes = [self._sizes[at > 0] if dim is None else dim for at, dim in enumerate(dims)]
        if dtype == tf.string:
            return np.full(sizes, self._string, object)
        if dtype.is_floating or dtype.is_complex:
            return self._random.random(sizes).astype(dtype.as_numpy_dtype)
        if dtype.is_integer or dtype.is_bool:  # 0 and 1 are valid ids, labels and masks.
            return self._random.integers(0, 2, sizes).astype(dtype.as_numpy_dtype)
        raise UnsupportedInputError(f"it takes a {dtype.name} tensor")


def _example(nodes: Iterable[tuple[GraphView, NodeDef]]) -> bytes | None:
    """A tf.Example with the dense features that the nodes parse, or None if they parse none."""
    parsers = [
        (view, node) for view, node in nodes if node.op in ("ParseExample", "ParseExampleV2")
    ]
    example = tf.train.Example()
    for view, node in parsers:
        dtypes, shapes = node.attr["Tdense"].list.type, node.attr["dense_shapes"].list.shape
        for key, dtype, shape in zip(_dense_keys(view, node), dtypes, shapes):
            count = math.prod(abs(dim.size) for dim in shape.dim)
            feature = example.features.feature[key.decode()]
            if dtype == tf.string.as_datatype_enum:
                feature.bytes_list.value[:] = [b"1"] * count
            elif dtype == tf.int64.as_datatype_enum:
                feature.int64_list.value[:] = [1] * count
            else:
                feature.float_list.value[:] = [0.75] * count
    return example.SerializeToString(deterministic=True) if parsers else None


def _dense_keys(view: GraphView, parser: NodeDef) -> list[bytes]:
    inputs = view.data[parser.name]
    if parser.op == "ParseExample":
        first = 2 + parser.attr["Nsparse"].i
        sources = inputs[first : first + parser.attr["Ndense"].i]
    else:
        sources = inputs[3:4]
    nodes = [view.nodes.get(producer(tensor)) for tensor in sources]
    values = [x.attr["value"].tensor for x in nodes if x is not None and x.op == "Const"]
    if len(values) < len(nodes):
        return []
    return [key for value in values for key in tf.make_ndarray(value).ravel()]
