"""Ops that reduce or scan along some axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import graph_pieces
from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import PARTIAL, WHOLE, Split
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules.signatures import Signature, letters, replaced, rule

_SHARE_MEAN = "_shared_vars_share_mean"
_COMBINERS = {
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Any": tf.reduce_any,
    "All": tf.reduce_all,
    "Prod": tf.reduce_prod,
}


def _reduction(node: Node) -> Signature:
    """The labels of an op that reduces input 0 along the axes in input 1."""
    labels, dims = letters(node.rank(0)), node.dims(0)
    axes, keeps = node.axes(1, len(labels)), node.attr("keep_dims")
    kept = [1 if at in axes else x for at, x in enumerate(dims) if keeps or at not in axes]
    summed = "".join(labels[at] for at in axes)
    return Signature([labels], [replaced(labels, axes, "." * keeps)], summed, [(0,)], dims=kept)


def _reduces_rows(node: Node, signature: Signature) -> str | None:
    """The label of the input's split axis, if the op reduces it."""
    layout = node.inputs[0].layout
    label = signature.inputs[0][layout.axis] if isinstance(layout, Split) else "."
    return label if label in signature.summed else None


@rule("Sum")
def _sum(node: Node) -> Signature | list[Value]:
    origin = node.inputs[1].origin
    if not node.inputs[1].is_constant and origin and origin.op.type == "BroadcastGradientArgs":
        return _undo_broadcast(node, origin.entries(node.inputs[1].output_index))
    return _reduction(node)


def _undo_broadcast(node: Node, operand: list[sizes.Dim]) -> Signature | list[Value]:
    """The gradient of an operand that was broadcast. Its axes are chosen as the step runs.

    An axis with the batch's rows is among them only if the batch has one row. Every replica then
    holds that row, so summing its own part is right either way.
    """
    origin, dims = node.inputs[1].origin, node.dims(0)
    span = max(len(origin.entries(0)), len(origin.entries(1)))
    kept = [*[1] * (span - len(operand)), *operand, *dims[span:]]
    labels, share = letters(len(dims)), node.program.share
    output = "".join(x if share.divides(dim) else "." for x, dim in zip(labels, kept))
    summed = "".join(x for x, dim in zip(labels, kept) if dim == 1)
    if not node.attr("keep_dims"):
        # The result has no known rank, but a Reshape follows, which can take it with all axes.
        (result,) = node.run_whole_on_demand()
        specs = [tf.TensorSpec(x.shape_in(WHOLE), x.dtype) for x in node.inputs]
        graph = graph_pieces.traced(lambda x, axes: [tf.reduce_sum(x, axes, True)], specs)
        (result.with_axes_kept,) = node.walk(node.program, graph, node.inputs, [0])
        return [result]
    return Signature([labels], [output], summed, [(0,)], dims=kept)


@rule("Mean")
def _mean(node: Node) -> Signature | list[Value] | None:
    signature, dtype, share = _reduction(node), node.inputs[0].dtype, node.program.share
    if not dtype.is_floating:
        return Signature(signature.inputs, signature.outputs, dims=signature.dims)

    def emit(tensors: list[Any], label: str) -> list[Any]:
        (mean,) = node.copy(tensors).outputs
        if label not in signature.summed:
            return [mean]
        weight = tf.cast(share.rows, tf.float64) / tf.cast(share.total, tf.float64)
        return [mean * tf.cast(weight, dtype)]

    signature.emit = emit
    return (_reduces_rows(node, signature) and _around_mean(node, signature)) or signature


def _around_mean(node: Node, signature: Signature) -> list[Value] | None:
    """The mean of x - mean(x), or of its square, without waiting for mean(x) to be exchanged."""
    maker, is_square = node.inputs[0].origin, False
    if maker is not None and maker.op.type == "Square":
        maker, is_square = maker.inputs[0].origin, True
    if maker is None or maker.op.type not in ("Sub", "SquaredDifference")[: 2 - is_square]:
        return None
    (x, mean), axes = maker.inputs, node.axes(1, node.rank(0))
    of_x = mean.origin
    if of_x is None or of_x.op.type != "Mean" or of_x.inputs[0] is not x:
        return None
    if x.dtype not in (tf.float32, tf.bfloat16):  # float16's squares must overflow as they would.
        return None
    if not of_x.attr("keep_dims") or {*of_x.axes(1, node.rank(0))} != {*axes}:
        return None
    if mean.program is not node.program or x.layout != node.inputs[0].layout:
        return None
    of_x.moments = of_x.moments or _moments(of_x, axes)
    (first, second), centre = of_x.moments, tf.cast(mean.get(WHOLE, node.need), tf.float64)
    result = first - centre
    if is_square or maker.op.type == "SquaredDifference":
        result = tf.maximum(second - tf.square(first), 0) + tf.square(result)
    result = tf.cast(result if node.attr("keep_dims") else tf.squeeze(result, axes), x.dtype)
    return [node.result(0, WHOLE, result, Facts(tuple(signature.dims or ())))]


def _moments(mean: Node, axes: list[int]) -> list[Any]:
    """The whole batch's means of a Mean's input and of its square.

    Each replica measures around its own mean. The parts are put together in float64, where the
    square of a large mean does not swamp a small variance.
    """
    x, share = mean.inputs[0], mean.program.share
    own = x.get(x.layout, mean.need)
    centre = tf.reduce_mean(own, axes, keepdims=True)
    spread = tf.reduce_mean(tf.math.squared_difference(own, centre), axes, keepdims=True)
    mean.program.on_rows.update((centre.op, spread.op))
    centre, spread = tf.cast(centre, tf.float64), tf.cast(spread, tf.float64)
    weight = tf.cast(share.rows, tf.float64) / tf.cast(share.total, tf.float64)
    parts = share.unless_borrowed(tf.stack([centre, spread + tf.square(centre)]) * weight)
    total = Value(mean.program, tf.float64, Facts(), PARTIAL, parts).get(WHOLE, mean.need)
    return tf.unstack(total, 2)


@rule("Max Min Any All Prod")
def _extreme(node: Node) -> Signature | list[Value]:
    signature, value = _reduction(node), node.inputs[0]
    if _reduces_rows(node, signature) is None:
        return Signature(signature.inputs, signature.outputs, dims=signature.dims)
    (own,) = node.copy([value.get(value.layout, node.need), node.whole(1)]).outputs
    return combined(node, node.op.type, own, signature.dims or ())


def combined(node: Node, kind: str, own: Any, dims: Sequence[sizes.Dim]) -> list[Value]:
    """The "Max", or the like, of the replicas' results. Each fills its line of a summed table."""
    share = node.program.share
    node.program.on_rows.add(own.op)
    if kind in ("Max", "Min") and own.dtype.is_floating:
        neutral: Any = float("-inf" if kind == "Max" else "inf")
    else:
        neutral = {"Any": False, "All": True, "Prod": 1}.get(kind)
        neutral = (
            getattr(own.dtype, "min" if kind == "Max" else "max") if neutral is None else neutral
        )
    own = share.unless_borrowed(own, tf.constant(neutral, own.dtype))
    line = tf.reshape(tf.cast(own, tf.int32) if own.dtype.is_bool else own, [1, -1])
    around = [[share.index, share.replicas - 1 - share.index], [0, 0]]
    facts = Facts((share.replicas, sizes.product(dims)))
    table = Value(node.program, line.dtype, facts, PARTIAL, tf.pad(line, around))
    lines = tf.cast(table.get(WHOLE, node.need), own.dtype)
    result = tf.reshape(_COMBINERS[kind](lines, 0), tf.shape(own))
    return [node.result(0, WHOLE, result, Facts(tuple(dims)))]


@rule("EuclideanNorm ReduceJoin")
def _norm_or_join(node: Node) -> Signature | list[Value]:
    signature, dtype = _reduction(node), node.inputs[0].dtype
    if _reduces_rows(node, signature) and dtype.is_floating:
        keeps = node.attr("keep_dims")
        return node.expand(lambda x, axes: [tf.sqrt(tf.reduce_sum(tf.square(x), axes, keeps))])
    return Signature(signature.inputs, signature.outputs, dims=signature.dims)


@rule("ArgMax ArgMin")
def _position(node: Node) -> Signature:
    labels = letters(node.rank(0))
    return Signature([labels], [replaced(labels, node.axes(1, len(labels)), "")])


@rule("Cumsum Cumprod CumulativeLogsumexp")
def _scan(node: Node) -> Signature:
    labels = replaced(letters(node.rank(0)), node.axes(1, node.rank(0)), None)
    return Signature([labels], [labels], linear=[(0,)] if node.op.type == "Cumsum" else ())


@tf.custom_gradient
def share_mean(x: Any) -> Any:
    """In a partitioned function, `x` with each row replaced by the mean of its replica's rows.

    This is the one op whose result depends on the replicas. It is its own gradient.
    """
    marked = tf.raw_ops.Snapshot(input=x)
    graph_pieces.mark(marked.op, _SHARE_MEAN)
    return marked, share_mean


@rule("Snapshot")
def _share_mean(node: Node) -> list[Value]:
    if not graph_pieces.is_marked(node.op, _SHARE_MEAN):
        return node.inputs
    value = node.inputs[0]
    is_split = value.layout == Split(0) or (
        value.dims and node.program.share.divides(value.dims[0])
    )
    layout = Split(0) if is_split else WHOLE
    rows = value.get(layout, node.need)
    mean = tf.broadcast_to(tf.reduce_mean(rows, 0, keepdims=True), tf.shape(rows))
    return [node.result(0, layout, mean, Facts(value.dims))]
