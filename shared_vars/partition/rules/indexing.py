"""Ops that look elements up by index, or add them up by index."""

from __future__ import annotations

from shared_vars.partition.programs.nodes import Node, Unknown
from shared_vars.partition.rules.signatures import Signature, letters, replaced, rule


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


def _index_depth(node: Node, at: int) -> int:
    depth = node.dims(at)[-1]
    if not isinstance(depth, int):
        raise Unknown
    return depth


@rule("GatherNd")
def _gather_nd(node: Node) -> Signature:
    depth, places = _index_depth(node, 1), letters(node.rank(1) - 1)
    rest = letters(node.rank(0) - depth, len(places))
    return Signature(["." * depth + rest, places + "."], [places + rest], linear=[(0,)])


@rule("ScatterNd")
def _scatter_nd(node: Node) -> Signature | None:
    places, dims = letters(node.rank(0) - 1), node.entries(2)
    if node.inputs[1].dtype.is_bool or not places:
        return None
    updates = places + "." * (node.rank(1) - len(places))
    return Signature([places + ".", updates], ["." * len(dims)], places, dims=dims)


@rule("UnsortedSegmentSum")
def _segment_sum(node: Node) -> Signature:
    labels, count = letters(node.rank(0)), node.rank(1)
    segments = node.inputs[2].facts.entries
    dims = [None if segments is None else segments.flat[0], *node.dims(0)[count:]]
    return Signature([labels, labels[:count]], ["." + labels[count:]], labels[:count], dims=dims)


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


@rule("TopKV2")
def _top_k(node: Node) -> Signature:
    labels = letters(node.rank(0) - 1) + "."
    return Signature([labels], [labels, labels])


@rule("InTopKV2")
def _in_top_k(node: Node) -> Signature:
    return Signature(["a.", "a"], ["a"])


@rule("LowerBound UpperBound")
def _search_sorted(node: Node) -> Signature:
    return Signature(["a.", "ab"], ["ab"])
