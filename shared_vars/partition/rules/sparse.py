"""Ops in which a sparse tensor meets a dense one that has the batch's rows.

A sparse tensor is whole, since its rows differ in their numbers of entries.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import WHOLE, Split
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules import indexing
from shared_vars.partition.rules.signatures import Signature, rule


def _own_entries(node: Node, indices: Any, values: Any, rows: Any) -> list[Any]:
    """The entries of a sparse matrix in the replica's `rows` rows, counted from its first."""
    indices -= indexing.first_position(node, rows) * [1, 0]
    own = (indices[:, 0] >= 0) & (indices[:, 0] < rows)
    return [indices[own], values[own]]


@rule("CTCLoss CTCLossV2")
def _ctc_loss(node: Node) -> Signature:
    def emit(tensors: list[Any], label: str) -> list[Any]:
        logits, indices, values, lengths = tensors
        labels = _own_entries(node, indices, values, tf.size(lengths, tf.int64))
        return node.copy([logits, *labels, lengths]).outputs

    return Signature(["YaZ", "", "", "a"], ["a", "YaZ"], emit=emit, positional=True)


@rule("SparseTensorDenseMatMul")
def _product(node: Node) -> Signature | None:
    """The gradient of a weight that a sparse batch was multiplied by."""
    dims = [node.entries(2)[1], node.dims(3)[1]]
    if not node.attr("adjoint_a") or node.attr("adjoint_b") or node.attr("Tindices") != tf.int64:
        return None

    def emit(tensors: list[Any], label: str) -> list[Any]:
        indices, values, shape, dense = tensors
        own = tf.shape(dense, tf.int64)
        shape -= node.program.share.whole_shape(own, 0) - own
        return node.copy([*_own_entries(node, indices, values, own[0]), shape, dense]).outputs

    signature = Signature(["", "", "", "a."], [".."], "a", dims=dims, emit=emit, positional=True)
    return signature if indexing.is_small(node, dims, node.inputs[3]) else None


@rule("SparseSegmentMeanGrad SparseSegmentSqrtNGrad SparseSegmentSumGrad")
def _segment_gradient(node: Node) -> Signature:
    """A replica takes the other rows for zeros. With no entries, the kernel would set no result."""
    rest = node.dims(0)[1:]

    def emit(tensors: list[Any], label: str) -> list[Any]:
        own = tf.shape(tensors[0], tf.int64)
        first, whole = indexing.first_position(node, own[0]), node.program.share.whole_shape(own, 0)
        padded = tf.pad(tensors[0], [[first, whole[0] - first - own[0]], *[[0, 0]] * len(rest)])
        return node.copy([padded, *tensors[1:]]).outputs

    dots = "." * len(rest)
    return Signature(
        ["a" + dots], ["." + dots], "a", dims=[None, *rest], emit=emit, positional=True
    )


@rule("SparseCross SparseCrossHashed SparseCrossV2")
def _cross(node: Node) -> list[Value] | None:
    """Crossed dense tensors give equally many entries for each row, so these can be split."""
    count = len(node.attr("dense_types"))
    if node.attr("N") or all(x.layout != Split(0) for x in node.inputs):
        return None
    rows, each = node.dims(0)[0], sizes.product(node.dims(at)[1] for at in range(count))
    layouts = [Split(0) if at < count else WHOLE for at in range(len(node.inputs))]
    op = node.copy([x.get(layout, node.need) for x, layout in zip(node.inputs, layouts)])
    node.program.on_rows.add(op)
    indices, values, shape = op.outputs
    indices += indexing.first_position(node, shape[0]) * [1, 0]
    shape, length = node.program.share.whole_shape(shape, 0), sizes.times(rows, each)
    return [
        node.result(0, Split(0), indices, Facts((length, 2))),
        node.result(1, Split(0), values, Facts((length,))),
        node.result(2, WHOLE, shape, Facts((2,), np.array([rows, each], object))),
    ]
