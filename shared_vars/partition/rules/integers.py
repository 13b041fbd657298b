"""Follows small tensors of integers, since shapes and axes are data in a TensorFlow graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts, each
from shared_vars.partition.programs.layouts import PARTIAL, WHOLE, Blocks, Layout, Split
from shared_vars.partition.programs.nodes import Node, Unknown
from shared_vars.partition.programs.sizes import Dim, Size
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules.signatures import rule

_MOST_ENTRIES = 64
_DTYPES = (tf.int32, tf.int64, tf.bool)


def evaluate(node: Node) -> list[Any] | None:
    """The entries of each output, as far as they follow from those of the inputs."""
    fn = _EVALUATORS.get(node.op.type)
    if fn is None or not all(x.dtype in _DTYPES for x in node.op.outputs):
        return None
    arrays = list(map(_entries, node.inputs))
    if any(x is None for x in arrays):
        return None
    try:
        results = fn(node, *arrays)
    except (Unknown, IndexError, ValueError):  # Such an op is left to run, and to fail, itself.
        return None
    results = [np.array(x, object) for x in (results if isinstance(results, tuple) else [results])]
    fits = all(abs(x) < 2**31 for array in results for x in array.flat if isinstance(x, int))
    return results if fits and all(x.size <= _MOST_ENTRIES for x in results) else None


def _entries(value: Value) -> Any:
    if value.facts.entries is not None:
        return value.facts.entries
    dims: Any = value.dims
    is_small = dims is not None and all(isinstance(x, int) for x in dims) and len(dims) < 2
    if is_small and value.layout is WHOLE and value.likely_size() <= _MOST_ENTRIES:
        return np.full(dims, None, object)
    return None


def _constant(node: Node) -> Any:
    if node.op.outputs[0].shape.num_elements() > _MOST_ENTRIES:
        raise Unknown
    return tf.make_ndarray(node.attr("value")).astype(object)


def _exact(array: Any) -> Any:
    if not all(isinstance(x, int) for x in array.flat):
        raise Unknown
    return array.astype(np.int64)


def _on_ints(fn: Callable[..., Any]) -> Callable[..., Any]:
    """An elementwise evaluator that knows an entry only if it is given numbers."""

    def entry(*xs: Dim) -> Any:
        return fn(*xs) if all(isinstance(x, int) for x in xs) else None

    return lambda node, *arrays: each(entry, *arrays)


def _floor_divided(a: Dim, b: Dim) -> Dim:
    return a // b if isinstance(a, int) and isinstance(b, int) and b else sizes.divided(a, b)


def _added(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    if isinstance(a, Size) and isinstance(b, Size) and a.symbols == b.symbols:
        return Size(a.factor + b.factor, a.symbols)
    return a if b == 0 else b if a == 0 else None


def _larger(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return a if b in (0, 1) and isinstance(sizes.divided(a, sizes.ROWS), int) else None


def _strided_slice(node: Node, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    if x.ndim != 1 or len(begin) != 1 or node.attr("ellipsis_mask") or node.attr("new_axis_mask"):
        raise Unknown
    if node.attr("shrink_axis_mask"):
        return x[_exact(begin)[0]]
    start = None if node.attr("begin_mask") else _exact(begin)[0]
    stop = None if node.attr("end_mask") else _exact(end)[0]
    return x[start : stop : _exact(strides)[0]]


def _slice(node: Node, x: Any, begin: Any, size: Any) -> Any:
    return x[tuple(slice(b, None if n < 0 else b + n) for b, n in zip(_exact(begin), _exact(size)))]


def _split(node: Node, x: Any, lengths: Any, axis: Any) -> Any:
    lengths, axis = _exact(lengths), _exact(axis).item()
    lengths[lengths == -1] = x.shape[axis] - lengths.sum() - 1
    if lengths.min() < 0 or lengths.sum() != x.shape[axis]:
        raise Unknown
    return tuple(np.split(x, np.cumsum(lengths)[:-1], axis))


def _gather(node: Node, x: Any, indices: Any, axis: Any) -> Any:
    if node.attr("batch_dims") or (_exact(indices) < 0).any():
        raise Unknown
    return np.take(x, _exact(indices), int(_exact(axis)))


def _stitch(node: Node, *arrays: Any) -> Any:
    indices, values = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    if any(x.shape != y.shape for x, y in zip(indices, values)):
        raise Unknown
    found = {at: x for ats, xs in zip(indices, values) for at, x in zip(_exact(ats).flat, xs.flat)}
    return [found.get(at) for at in range(max(found, default=-1) + 1)]


def _product(node: Node, x: Any, axes: Any) -> Any:
    if x.ndim != 1 or axes.size != 1:
        raise Unknown
    return [sizes.product(x)] if node.attr("keep_dims") else sizes.product(x)


def _range(node: Node, *bounds: Any) -> Any:
    numbers = range(*(int(_exact(x)) for x in bounds))
    if len(numbers) > _MOST_ENTRIES:
        raise Unknown
    return list(numbers)


def _fill(node: Node, shape: Any, value: Any) -> Any:
    if _exact(shape).prod() > _MOST_ENTRIES:
        raise Unknown
    return np.full(tuple(_exact(shape)), value.item(), object)


def _tile(node: Node, x: Any, times: Any) -> Any:
    if x.size * math.prod(_exact(times).tolist()) > _MOST_ENTRIES:
        raise Unknown
    return np.tile(x, _exact(times))


def _padded(node: Node, x: Any, around: Any, filler: Any) -> Any:
    ((before, after),) = _exact(around)
    if not 0 <= min(before, after) <= max(before, after) <= _MOST_ENTRIES:
        raise Unknown
    return [*[filler.item()] * before, *x, *[filler.item()] * after]


def _difference(node: Node, x: Any, y: Any) -> Any:
    kept = [at for at, entry in enumerate(_exact(x)) if entry not in _exact(y)]
    return x[kept], kept


def _broadcast_axes(node: Node, *shapes: Any) -> Any:
    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(x)) + _exact(x).tolist() for x in shapes]
    if padded[0] == padded[1] and len(shapes[0]) == len(shapes[1]):
        return [], []
    return tuple([at for at, length in enumerate(x) if length == 1] for x in padded)


def _broadcast_shape(node: Node, *shapes: Any) -> Any:
    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(x)) + list(x) for x in shapes]
    return [None if None in pair else sizes.broadcast(*pair) for pair in zip(*padded)]


def _concat_offsets(node: Node, axis: Any, *shapes: Any) -> Any:
    offsets, so_far = [], 0
    for shape in shapes:
        offsets.append([0] * len(shape))
        offsets[-1][int(_exact(axis))] = so_far
        so_far = _added(so_far, shape[int(_exact(axis))])  # type: ignore[assignment]
    return tuple(offsets)


def _cast(node: Node, x: Any) -> Any:
    if tf.bool in (node.attr("SrcT"), node.attr("DstT")):
        return _on_ints(bool if node.attr("DstT") == tf.bool else int)(node, x)
    if node.attr("SrcT") not in _DTYPES:
        raise Unknown
    return x


def _select(node: Node, *arrays: Any) -> Any:
    return each(lambda test, a, b: a if test else None if test is None else b, *arrays)


_EVALUATORS: dict[str, Callable[..., Any]] = {
    "Const": _constant,
    "Cast": _cast,
    "Pack": lambda node, *xs: np.stack(xs, node.attr("axis")),
    "Unpack": lambda node, x: tuple(np.moveaxis(x, node.attr("axis"), 0)),
    "ConcatV2": lambda node, *xs: np.concatenate(xs[:-1], int(_exact(xs[-1]))),
    "Reshape": lambda node, x, shape: x.reshape(_exact(shape)),
    "ExpandDims": lambda node, x, axis: np.expand_dims(x, _exact(axis).item()),
    "Squeeze": lambda node, x: np.squeeze(x, tuple(node.attr("squeeze_dims")) or None),
    "Transpose": lambda node, x, order: np.transpose(x, _exact(order)),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "SplitV": _split,
    "GatherV2": _gather,
    "DynamicStitch": _stitch,
    "Fill": _fill,
    "Tile": _tile,
    "Range": _range,
    "ListDiff": _difference,
    "InvertPermutation": lambda node, x: np.argsort(_exact(x)).tolist(),
    "ZerosLike": lambda node, x: np.full(x.shape, 0, object),
    "Prod": _product,
    "Mul": lambda node, a, b: each(sizes.times, a, b),
    "FloorDiv": lambda node, a, b: each(_floor_divided, a, b),
    "AddV2": lambda node, a, b: each(_added, a, b),
    "Sub": lambda node, a, b: each(
        lambda x, y: 0 if sizes.equal(x, y) else _added(x, sizes.times(y, -1)), a, b
    ),
    "Maximum": lambda node, a, b: each(_larger, a, b),
    "Minimum": _on_ints(min),
    "FloorMod": _on_ints(lambda a, b: a % b if b else None),
    "Neg": _on_ints(operator.neg),
    "Less": _on_ints(operator.lt),
    "Greater": _on_ints(operator.gt),
    "GreaterEqual": _on_ints(operator.ge),
    "LessEqual": _on_ints(operator.le),
    "Equal": _on_ints(operator.eq),
    "LogicalAnd": _on_ints(operator.and_),
    "LogicalOr": _on_ints(operator.or_),
    "PadV2": _padded,
    "SelectV2": _select,
    "BroadcastGradientArgs": _broadcast_axes,
    "BroadcastArgs": _broadcast_shape,
    "ConcatOffset": _concat_offsets,
}


@rule("Shape ShapeN Size Rank")
def _measure(node: Node) -> list[Value]:
    """These give the whole batch's numbers, and need no exchange for them."""
    results = []
    for at, value in enumerate(node.inputs):
        entries: Any = value.dims
        if entries is not None and node.op.type in ("Size", "Rank"):
            entries = sizes.product(entries) if node.op.type == "Size" else len(entries)
        facts = Facts() if value.dims is None else Facts(None, np.array(entries, object))
        dims = None if facts.entries is None else facts.entries.shape
        result = node.result(at, WHOLE, None, Facts(dims, facts.entries))
        result.remake = _measurer(node, value, result.dtype)
        results.append(result)
    return results


@rule("Range")
def _count(node: Node) -> list[Value]:
    """It runs whole. With its length known, what is computed from it can be split."""
    bounds = [x.facts.entries for x in node.inputs]
    start, limit, step = (None if x is None else x.item() for x in bounds)
    length = sizes.divided(limit, step) if start == 0 else None
    return node.run_whole([Facts((max(length, 0) if isinstance(length, int) else length,))])


def _measurer(node: Node, value: Value, dtype: tf.DType) -> Callable[[Layout, Need], Any]:
    def measure(layout: Layout, need: Need) -> Any:
        if layout is not WHOLE:
            return None
        if node.op.type != "Size":
            shape = _whole_shape(node, value, dtype)
            return tf.size(shape, dtype) if node.op.type == "Rank" else shape
        size = tf.reduce_prod(_whole_shape(node, value, tf.int64))
        # The index is out of range if the size is, so that the step fails as one device's does.
        with tf.name_scope(f"size_of_whole_batch_must_fit_{dtype.name}"):
            return tf.cast(size, dtype)[None][tf.cast(size > dtype.max, tf.int32)]

    return measure


def _whole_shape(node: Node, value: Value, dtype: tf.DType) -> Any:
    share = node.program.share
    if value.dims is not None:
        per_row = [x if isinstance(x, int) else sizes.divided(x, sizes.ROWS) for x in value.dims]
        if all(isinstance(x, int) for x in per_row):
            total = tf.cast(share.total, dtype)
            lengths = [x if x is dim else x * total for x, dim in zip(per_row, value.dims)]
            return tf.convert_to_tensor(lengths, dtype)
    # A replica's share is measured if there is one, or the whole would be computed just for this.
    for layout, tensor in value.forms.items():
        if layout is PARTIAL or value.dtype == tf.variant:
            return tf.shape(tensor, dtype)
        if isinstance(layout, (Split, Blocks)) and (
            layout == value.layout or (value.dims and share.divides(value.dims[layout.axis]))
        ):
            return share.whole_shape(tf.shape(tensor, dtype), layout.axis)
    return tf.shape(value.get(WHOLE, node.need), dtype)
