"""Proves that indices stay within the row that they belong to, as `tf.range(batch_size)` does.

A scatter, a lookup or a crop with such indices needs no other replica's rows. The proof follows
the ops that made the indices backwards, and gives up at any op that it does not know.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.layouts import Split
from shared_vars.partition.programs.nodes import Node, Unknown
from shared_vars.partition.programs.sizes import Dim, Size
from shared_vars.partition.programs.values import Value

_ROW = "the positions of one row"
_KEEP_ORDER = ("Cast", "ExpandDims", "Reshape", "Squeeze", "StridedSlice")


class _Steps(NamedTuple):
    """Numbers of the form `row * stride + n * step`, with `0 <= n < times`."""

    stride: Dim
    step: Dim = 1
    times: Dim = 1

    def are_within(self, width: Dim) -> bool:
        span = sizes.times(self.step, self.times) if self.times != 1 else 1
        if isinstance(span, int) and isinstance(width, int):
            return span <= width
        return sizes.divided(width, span) is not None


def stay_in_row(indices: Value, axis: int, length: Dim, column: int | None = None) -> bool:
    """Whether indices with rows along `axis` point at their own row's share of an axis.

    That axis has this `length`. With a `column`, only the indices at `[..., column]` count.
    """
    share, dims = indices.program.share, indices.dims or ()
    if not (share.divides(length) and share.divides(dims[axis])):
        return False
    place: list[Any] = [*[None] * (len(dims) - 1), column]
    place[axis] = _ROW
    found, each = _at(indices, place), sizes.divided(length, share.batch_dim)
    return isinstance(found, _Steps) and found.stride == each and found.are_within(each)


def _at(value: Value, place: Sequence[Any], depth: int = 0) -> Any:
    """What all entries at `place` are: one number, `_Steps`, or None if that is not known.

    For each axis, `place` has a position, None for any position, or `_ROW`.
    """
    node, rows = value.origin, value.program.share.batch_dim
    if value.dims is None or value.dtype not in (tf.int32, tf.int64) or depth > 16:
        return None
    if value.is_constant:
        return _in_array(value.facts.entries.astype(np.int64), place, rows)
    if not value.dims and value.facts.entries is not None:
        return value.facts.entries.item()
    try:
        found = node and _made_by(node, value, place, depth + 1)
    except Unknown:
        found = None
    return _looked_up(value) if found is None and node else found


def _made_by(node: Node, value: Value, place: Sequence[Any], depth: int) -> Any:
    kind, dims, rows = node.op.type, value.dims or (), value.program.share.batch_dim

    def of(at: int, inner: Sequence[Any] | None = None) -> Any:
        """By default, an input's entries that are repeated or broadcast to `place`."""
        if inner is None:
            pairs = zip(node.dims(at)[::-1], dims[::-1], place[::-1])
            inner = [x if sizes.equal(old, new) else None for old, new, x in pairs][::-1]
        return _at(node.inputs[at], inner, depth)

    if kind == "Const":
        return _in_array(tf.make_ndarray(node.attr("value")), place, rows)
    if kind == "Range" and of(0) == 0 and _is_positive(step := of(2)):
        each = sizes.divided(dims[0], rows) if place[0] == _ROW else None
        return _Steps(sizes.times(each, step), step, each) if each else _Steps(0, step, dims[0])
    if kind == "TopKV2":
        return _Steps(0, 1, node.dims(0)[-1])
    if kind.startswith("SparseCross") and value.layout == Split(0) and [*place] == [_ROW, 0]:
        return _Steps(sizes.divided(node.dims(0)[0], rows))
    if kind in ("Add", "AddV2", "FloorDiv", "Mul"):
        return {"FloorDiv": _quotient, "Mul": _product}.get(kind, _sum)(of(0), of(1))
    if kind in ("BroadcastTo", "Fill", "Tile"):
        return of(kind == "Fill")
    if kind == "Transpose":
        return of(0, [place[at] for at in np.argsort(node.axes(1, len(dims)))])
    if kind in ("ConcatV2", "Pack"):
        return of(*_in_joined(node, place))
    if kind in _KEEP_ORDER and sizes.equal(sizes.product(node.dims(0)), sizes.product(dims)):
        is_reversed = kind == "StridedSlice" and min(node.ints(3), default=1) < 0
        return None if is_reversed else of(0, _before_reshape(node, dims, place))
    return {"OnesLike": 1, "ZerosLike": 0}.get(kind)


def _looked_up(value: Value) -> _Steps | None:
    """The indices of a gather with batch axes must be in range. Its gradient flattens them."""
    tensor = value.origin.op.outputs[value.output_index]
    for op in tensor.consumers():
        if op.type == "GatherV2" and op.inputs[1] is tensor and op.get_attr("batch_dims"):
            axis, shape = tf.get_static_value(op.inputs[2]), op.inputs[0].shape
            return None if axis is None or not shape.rank else _Steps(0, 1, shape[int(axis)])
    return None


def _is_positive(x: Any) -> bool:
    return isinstance(x, Size) or (isinstance(x, int) and x > 0)


def _sum(a: Any, b: Any) -> Any:
    if a == 0 or b == 0:
        return b if a == 0 else a
    if not (isinstance(a, _Steps) and isinstance(b, _Steps) and 0 in (a.stride, b.stride)):
        return None
    for coarse, fine in ((a, b), (b, a)):
        stride = b.stride if a.stride == 0 else a.stride
        if coarse.times == 1:
            return fine._replace(stride=stride)
        if fine.are_within(coarse.step):
            return _Steps(stride, 1, sizes.times(coarse.step, coarse.times))
    return None


def _product(a: Any, b: Any) -> Any:
    steps, factor = (b, a) if isinstance(b, _Steps) else (a, b)
    if isinstance(steps, _Steps) and _is_positive(factor):
        return _Steps(
            sizes.times(steps.stride, factor), sizes.times(steps.step, factor), steps.times
        )
    return 0 if 0 in (a, b) else None


def _quotient(a: Any, b: Any) -> Any:
    stride = sizes.divided(a.stride, b) if isinstance(a, _Steps) and _is_positive(b) else None
    return _Steps(stride, 1, stride) if stride and a.are_within(a.stride) else None


def _in_array(array: Any, place: Sequence[Any], rows: Dim) -> Any:
    chosen = [slice(x, x + 1) if isinstance(x, int) else slice(None) for x in place]
    array, stride = np.asarray(array[tuple(chosen)]), 0
    if not array.size or (array == array.flat[0]).all():
        return int(array.flat[0]) if array.size else None
    if _ROW in place and isinstance(rows, int):
        by_row = np.moveaxis(array, place.index(_ROW), 0).reshape(rows, -1)
        stride = int(by_row[1].min() - by_row[0].min())
        array = by_row - stride * np.arange(rows)[:, None]
    step = int(np.gcd.reduce(array, None)) or 1
    return _Steps(stride, step, int(array.max()) // step + 1) if array.min() >= 0 else None


def _in_joined(node: Node, place: Sequence[Any]) -> tuple[int, list[Any]]:
    """The input of a Pack or a ConcatV2 that `place` lies in, and the place there."""
    is_pack, inner = node.op.type == "Pack", list(place)
    axis = node.attr("axis") if is_pack else node.ints(-1)[0]
    if is_pack and len(node.inputs) == 1:
        inner[axis] = 0
    if is_pack and isinstance(inner[axis], int):
        return inner.pop(axis), inner
    for at in range(len(node.inputs) - 1):
        if not isinstance(inner[axis], int) or not isinstance(length := node.dims(at)[axis], int):
            break
        if inner[axis] < length:
            return at, inner
        inner[axis] -= length
    raise Unknown


def _before_reshape(node: Node, new: Sequence[Dim], place: Sequence[Any]) -> list[Any]:
    """A position carries over to an axis that has as many elements before it."""
    old, share = node.dims(0), node.program.share
    inner: list[Any] = [None] * len(old)
    for axis, length in enumerate(old):
        for target, x in enumerate(place):
            fits = share.divides(length) if x == _ROW else sizes.equal(length, new[target])
            if (
                x is not None
                and fits
                and sizes.equal(*map(sizes.product, (old[:axis], new[:target])))
            ):
                inner[axis] = x
    return inner
