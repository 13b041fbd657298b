"""Ops that look elements up by index, or add them up by index."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.layouts import Blocks, Split
from shared_vars.partition.programs.nodes import Node, Unknown
from shared_vars.partition.programs.sizes import Dim
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules import equations, reduce
from shared_vars.partition.rules.row_numbers import stay_in_row
from shared_vars.partition.rules.signatures import Signature, letters, replaced, rule

_LIKE_AN_EXCHANGE = 1 << 16  # Sending so many elements takes about as long as starting to send.


def lookup(node: Node, rank: int, axis: int, batch_dims: int) -> Signature:
    """For input 0, of this rank, gathered along `axis` by input 1."""
    batch_dims += node.rank(1) if batch_dims < 0 else 0
    if not 0 <= batch_dims <= axis < rank:
        raise Unknown
    table = replaced(letters(rank), [axis], ".")
    indices = table[:batch_dims] + letters(node.rank(1) - batch_dims, rank)
    output = table[:axis] + indices[batch_dims:] + table[axis + 1 :]
    return Signature([table, indices], [output], linear=[(0,)])


@rule("GatherV2")
def _gather(node: Node) -> Signature:
    (axis,) = node.axes(2, node.rank(0))
    return lookup(node, node.rank(0), axis, node.attr("batch_dims"))


def by_coordinates(node: Node, at: int, dims: Sequence[Dim], equation: str) -> Signature:
    """For an op whose input `at` has coordinates in a tensor of these lengths.

    In `equation`, "T" is that tensor, "#" its shape, "C" the coordinates, and "S" the slices at
    them. The signature is `positional` if one coordinate stays in its row.
    """
    *lengths, depth = node.dims(at)
    if not isinstance(depth, int) or depth > len(dims):
        raise Unknown
    places, own = letters(len(lengths)), "." * depth
    rest = letters(len(dims) - depth, len(places))
    for column, axis in itertools.product(range(depth), range(len(places))):
        if stay_in_row(node.inputs[at], axis, dims[column], column):
            own = replaced(own, [column], places[axis])
            break
    labels = {"T": own + rest, "#": "", "C": places + ".", "S": places + rest}
    given, made = equation.split(" -> ")
    signature = Signature([labels[x] for x in given], [labels[made]])
    if "S" in given and node.rank(given.index("S")) not in (0, len(places + rest)):
        raise Unknown  # A scatter takes a vector of coordinates for several of depth 1.
    signature.shapes = {given.index("#"): own + rest} if "#" in given else {}
    signature.dims = dims if made == "T" else (*lengths, *dims[depth:])
    if own.strip("."):
        source = given.index("#" if "#" in given else "T")
        _count_from_own_row(node, signature, at, own.strip("."), source, [x != "." for x in own])
    return signature


def _count_from_own_row(
    node: Node, signature: Signature, at: int, rows: str, source: int, columns: Any = True
) -> None:
    """Shifts these columns of input `at`, which point into input `source`: a tensor or a shape."""
    labels = signature.shapes.get(source) or signature.inputs[source]

    def emit(tensors: list[Any], label: str) -> list[Any]:
        if label == rows:
            shape = tensors[source] if signature.shapes else tf.shape(tensors[source], tf.int64)
            first = tf.cast(first_position(node, shape[labels.index(rows)]), tensors[at].dtype)
            tensors[at] -= first * tf.cast(columns, first.dtype)
        return node.copy(tensors).outputs

    signature.emit, signature.positional = emit, True


def first_position(node: Node, length: Any) -> Any:
    """Where the replica's share of a split axis begins, given the share's length."""
    share = node.program.share
    each = tf.cast(length, tf.int64) // tf.cast(share.held, tf.int64)
    return each * tf.cast(share.start, tf.int64)


@rule("GatherNd")
def _gather_nd(node: Node) -> Signature:
    return dataclasses.replace(by_coordinates(node, 1, node.dims(0), "TC -> S"), linear=[(0,)])


@rule("ScatterNd")
def _scatter_nd(node: Node) -> Signature:
    signature = by_coordinates(node, 0, node.entries(2), "CS# -> T")
    if node.inputs[1].dtype not in (tf.bool, tf.string):
        signature.summed = "".join(set(signature.inputs[0]) - {".", *signature.outputs[0]})
    return signature


@rule("SparseToDense")
def _to_dense(node: Node) -> Signature:
    signature = by_coordinates(node, 0, node.entries(1), "C#S -> T")
    signature.inputs = signature.inputs[: 2 + node.rank(2)]  # One value may serve all entries.
    return signature


@rule("TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate")
def _scatter_into(node: Node) -> Signature | list[Value]:
    signature = by_coordinates(node, 1, node.dims(0), "TCS -> T")
    kind, (given, _, updates) = node.op.type.removeprefix("TensorScatter"), node.inputs
    axis = _split_among(node, 1, 2, node.rank(1) - 1)
    if signature.positional or axis is None or isinstance(given.layout, (Split, Blocks)):
        return signature
    if kind == "Update" or given.dtype.is_bool or not is_small(node, given.dims, updates):
        return signature
    if kind in ("Max", "Min"):
        own = [node.whole(0), *(x.get(Split(axis), node.need) for x in node.inputs[1:])]
        return reduce.combined(node, kind, node.copy(own).outputs[0], node.dims(0))
    change = tf.add if kind == "Add" else tf.subtract
    return node.expand(lambda x, at, y: [change(x, tf.scatter_nd(at, y, tf.shape(x, at.dtype)))])


def _split_among(node: Node, first: int, second: int, count: int) -> int | None:
    """One of the first `count` axes, if either of two inputs is split along it."""
    layouts = (node.inputs[at].layout for at in (first, second))
    return next((x.axis for x in layouts if isinstance(x, Split) and x.axis < count), None)


def is_small(node: Node, result: Sequence[Dim] | None, rows: Value) -> bool:
    """Whether a result from each replica is likely to cost less than gathering `rows` would."""
    size = math.prod(map(sizes.guess, result or ())) * node.program.share.replicas
    return size <= max(rows.likely_size(), _LIKE_AN_EXCHANGE)


@rule("UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum")
def _segments(node: Node) -> Signature | list[Value]:
    kind, share = node.op.type.removeprefix("UnsortedSegment"), node.program.share
    labels, count, segments = letters(node.rank(0)), node.rank(1), node.inputs[2].facts.entries
    dims = [None if segments is None else segments.flat[0], *node.dims(0)[count:]]
    signature = Signature([labels, labels[:count]], ["." + labels[count:]], dims=dims)
    axis = _split_among(node, 0, 1, count)

    def emit(tensors: list[Any], label: str) -> list[Any]:
        data, ids, length = tensors
        if label in labels[:count]:
            length = share.own_shape(length[None], 0)[0]
            ids -= tf.cast(first_position(node, length), ids.dtype)
        return node.copy([data, ids, length]).outputs

    if axis is not None and stay_in_row(node.inputs[1], axis, dims[0]):
        signature.outputs = [labels[axis] + labels[count:]]
        signature.emit, signature.positional = emit, True
    elif kind == "Sum":
        signature.summed = labels[:count]
    elif axis is not None and is_small(node, dims, node.inputs[0]):
        own = [*(x.get(Split(axis), node.need) for x in node.inputs[:2]), node.whole(2)]
        return reduce.combined(node, kind, node.copy(own).outputs[0], dims)
    return signature


@rule("CropAndResize CropAndResizeGradBoxes CropAndResizeGradImage")
def _crop(node: Node) -> Signature | None:
    """Each box names its image. The images stay split if it is always one of the box's row."""
    equation, at = {
        "CropAndResize": ("{0}..Z a. a -> a..Z", 2),
        "CropAndResizeGradBoxes": ("a... {0}... a. a -> a.", 3),
        "CropAndResizeGradImage": ("a... a. a #{0}... -> {0}...", 2),
    }[node.op.type]
    images = node.entries(3) if "Image" in node.op.type else node.dims(at - 2)
    is_own = stay_in_row(node.inputs[at], 0, images[0])
    signature = equations.read(equation.format("a" if is_own else "."), node)
    if signature and is_own:
        _count_from_own_row(node, signature, at, "a", 3 if signature.shapes else at - 2)
        rest = [None] * (len(signature.outputs[0]) - 1)
        signature.dims = signature.dims or (node.dims(at)[0], *rest)
    return signature


@rule("Bincount DenseBincount")
def _histogram(node: Node) -> Signature | None:
    """A matrix is counted row by row. Weights with no elements stand for ones."""
    is_dense, labels = node.op.type == "DenseBincount", letters(node.rank(0))
    has_weights = 0 not in node.dims(2)
    if has_weights and node.dims(2) != node.dims(0):
        return None
    if is_dense and len(labels) == 2:
        return Signature(["a.", "", "a." * has_weights], ["a."])
    if is_dense and node.attr("binary_output"):
        return None
    return Signature([labels, "", labels * has_weights], ["."], labels)


@rule("OneHot")
def _one_hot(node: Node) -> Signature:
    labels, dims, depth = letters(node.rank(0)), node.dims(0), node.inputs[1].facts.entries
    at = node.attr("axis") % (len(labels) + 1)
    dims = (*dims[:at], None if depth is None else depth.flat[0], *dims[at:])
    return Signature([labels], [labels[:at] + "." + labels[at:]], dims=dims)
