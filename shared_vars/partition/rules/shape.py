"""Ops that move elements, or repeat them, whatever their values."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.layouts import PARTIAL, Split
from shared_vars.partition.programs.nodes import Node, Unknown
from shared_vars.partition.programs.sizes import Dim
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules import blocks
from shared_vars.partition.rules.signatures import Signature, letters, replaced, rule

_FIRST = [(0,)]


@rule("Reshape")
def _reshape(node: Node) -> Signature:
    """An axis stays split if as many elements come before it as before an axis of the result."""
    node.inputs[0] = node.inputs[0].with_axes_kept or node.inputs[0]
    old, new, share = node.dims(0), node.entries(1), node.program.share
    if -1 in new:
        rest = sizes.product(x for x in new if x != -1)
        new[new.index(-1)] = sizes.divided(sizes.product(old), rest)
    before, after = ["."] * len(old), ["."] * len(new)
    for axis, label in enumerate(letters(len(old))):
        if not (node.inputs[0].layout == Split(axis) or share.divides(old[axis])):
            continue
        for target, dim in enumerate(new):
            is_aligned = sizes.equal(sizes.product(old[:axis]), sizes.product(new[:target]))
            if is_aligned and share.divides(dim) and after[target] == ".":
                before[axis] = after[target] = label
                break
    labels = "".join(after)
    return Signature(["".join(before)], [labels], linear=_FIRST, shapes={1: labels}, dims=new)


@rule("ExpandDims")
def _expand(node: Node) -> Signature:
    labels, dims = letters(node.rank(0)), node.dims(0)
    (at,) = node.axes(1, len(labels) + 1)
    output = labels[:at] + "." + labels[at:]
    return Signature([labels], [output], linear=_FIRST, dims=[*dims[:at], 1, *dims[at:]])


@rule("Squeeze")
def _squeeze(node: Node) -> Signature | None:
    labels, dims = letters(node.rank(0)), node.dims(0)
    axes = [axis % len(dims) for axis in node.attr("squeeze_dims")]
    if not axes and not all(isinstance(x, int) for x in dims):
        return None
    axes = axes or [at for at, length in enumerate(dims) if length == 1]

    def emit(tensors: list[Any], label: str) -> list[Any]:  # A share of one row keeps its axis.
        return [tf.squeeze(tensors[0], axes) if axes else tf.identity(tensors[0])]

    return Signature([labels], [replaced(labels, axes, "")], linear=_FIRST, emit=emit)


@rule("ConjugateTranspose Transpose")
def _transpose(node: Node) -> Signature:
    labels = letters(node.rank(0))
    return Signature([labels], ["".join(labels[x] for x in node.axes(1, len(labels)))], "", _FIRST)


@rule("ConcatV2")
def _concat(node: Node) -> Signature | list[Value]:
    count, labels = len(node.inputs) - 1, letters(node.rank(0))
    (axis,) = node.axes(count, len(labels))
    lengths: Any = [node.dims(at)[axis] for at in range(count)]
    per_row: Any = [sizes.divided(x, sizes.ROWS) for x in lengths]
    dims = list(node.dims(0))
    if all(isinstance(x, int) for x in lengths):
        dims[axis] = sum(lengths)
    else:
        is_known = all(isinstance(x, int) for x in per_row)
        dims[axis] = sizes.times(sizes.ROWS, sum(per_row)) if is_known else None
    labels = replaced(labels, [axis], ".")
    signature = Signature([labels] * count, [labels], linear=[range(count)], dims=dims)
    return blocks.joined(node, axis, dims) or signature


@rule("Pack")
def _pack(node: Node) -> Signature:
    count, labels = len(node.inputs), letters(node.rank(0))
    at, dims = node.attr("axis") % (len(labels) + 1), node.dims(0)
    output = labels[:at] + "." + labels[at:]
    dims = (*dims[:at], count, *dims[at:])
    return Signature([labels] * count, [output], linear=[range(count)], dims=dims)


@rule("Unpack")
def _unpack(node: Node) -> Signature:
    labels = letters(node.rank(0))
    output = replaced(labels, [node.attr("axis") % len(labels)], "")
    return Signature([labels], [output] * node.attr("num"), linear=_FIRST)


@rule("Split SplitV")
def _split(node: Node) -> Signature | list[Value]:
    value, named_by = (1, 0) if node.op.type == "Split" else (0, 2)
    (axis,), count = node.axes(named_by, node.rank(value)), len(node.op.outputs)
    labels = replaced(letters(node.rank(value)), [axis], ".")
    signature = Signature([""] * value + [labels], [labels] * count, linear=[(value,)])
    if node.op.type == "SplitV":
        return signature
    length = sizes.divided(node.dims(value)[axis], count)
    spans = [(sizes.times(length, at), length) for at in range(count)]
    return blocks.parted(node, value, axis, spans) or signature


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(node: Node) -> Signature:
    paddings = node.inputs[1].facts.entries
    if paddings is None:
        raise Unknown
    padded = [at for at, pair in enumerate(paddings) if list(pair) != [0, 0]]
    labels = replaced(letters(node.rank(0)), padded, ".")
    return Signature([labels], [labels], linear=() if node.op.type == "PadV2" else _FIRST)


@rule("ReverseV2 Roll")
def _reorder(node: Node) -> Signature:
    labels = letters(node.rank(0))
    labels = replaced(labels, node.axes(len(node.inputs) - 1, len(labels)), None)
    return Signature([labels], [labels], linear=_FIRST)


@rule("ReverseSequence")
def _reverse_sequence(node: Node) -> Signature:
    labels = replaced(letters(node.rank(0)), [node.attr("seq_dim")], None)
    return Signature([labels, labels[node.attr("batch_dim")]], [labels])


@rule("Empty Fill")
def _fill(node: Node) -> Signature | list[Value]:
    if node.op.type == "Empty":  # Its state is only that it allocates. Zeros are as good as any.
        return node.expand(lambda shape: [tf.zeros(shape, node.attr("dtype"))])
    labels = letters(len(node.entries(0)))
    return Signature([], [labels], shapes={0: labels})


@rule("BroadcastTo")
def _broadcast_to(node: Node) -> Signature:
    dims = node.entries(1)
    labels = letters(len(dims))
    given = labels[len(labels) - node.rank(0) :]
    return Signature([given], [labels], shapes={1: labels}, broadcasts=True, dims=dims)


@rule("Tile")
def _tile(node: Node) -> Signature:
    """An axis is split if it is not repeated, or if all that it has is one entry, repeated."""
    old, times = node.dims(0), node.entries(1)
    labels = letters(len(old))
    kept = "".join(x if n == 1 else "." for x, n in zip(labels, times))
    made = "".join(x if dim == 1 and n != 1 else "." for x, dim, n in zip(labels, old, times))
    output = "".join(map(max, kept, made))
    return Signature([kept], [output], shapes={1: made}, dims=list(map(sizes.times, old, times)))


@rule("Slice XlaDynamicSlice")
def _slice(node: Node) -> Signature | list[Value]:
    old, begin, size = node.dims(0), node.entries(1), node.entries(2)
    kept = [(b, n) == (0, -1) or sizes.equal(n, dim) for dim, b, n in zip(old, begin, size)]
    labels = "".join(x if keep else "." for x, keep in zip(letters(len(old)), kept))
    dims = [dim if keep else None if n == -1 else n for dim, n, keep in zip(old, size, kept)]
    if kept.count(False) == 1 and node.op.type == "Slice":
        axis = kept.index(False)
        if block := blocks.parted(node, 0, axis, [(begin[axis], size[axis])]):
            return block
    return Signature([labels], [labels], linear=_FIRST, shapes={2: labels}, dims=dims)


@rule("XlaDynamicUpdateSlice")
def _update_slice(node: Node) -> Signature:
    """A start is clamped so that the update fits. Along an axis that it fills, the start is 0."""
    dims = node.dims(0)
    shorter = [at for at, pair in enumerate(zip(dims, node.dims(1))) if not sizes.equal(*pair)]
    labels = replaced(letters(len(dims)), shorter, ".")
    return Signature([labels, labels], [labels], dims=dims)


@rule("StridedSlice")
def _strided_slice(node: Node) -> Signature | list[Value]:
    value = node.inputs[0]
    if value.layout == Split(0) and value.dtype.is_floating and _takes_first_entry(node):
        op = node.copy([value.get(value.layout, node.need), *map(node.whole, (1, 2, 3))])
        node.program.on_rows.add(op)
        return [node.result(0, PARTIAL, node.program.share.on_first_row(op.outputs[0]))]
    sliced, result = _sliced_labels(node, node.dims(0))
    return Signature([sliced], [result], linear=_FIRST)


def _takes_first_entry(node: Node) -> bool:
    """Whether a slice starts with `[0` or `[:1`, as one in `tf.recompute_grad` does."""
    begin, end, strides = (node.entries(at)[:1] for at in (1, 2, 3))
    if strides != [1] or (node.attr("ellipsis_mask") | node.attr("new_axis_mask")) & 1:
        return False
    if node.attr("shrink_axis_mask") & 1:
        return begin == [0]
    from_start = node.attr("begin_mask") & 1 or begin == [0]
    return bool(from_start) and end == [1] and not node.attr("end_mask") & 1


@rule("StridedSliceGrad")
def _strided_slice_gradient(node: Node) -> Signature:
    dims = node.entries(0)
    sliced, result = _sliced_labels(node, dims)
    return Signature(["", "", "", "", result], [sliced], shapes={0: sliced}, dims=dims)


@rule("TensorStridedSliceUpdate")
def _strided_slice_update(node: Node) -> Signature:
    sliced, result = _sliced_labels(node, node.dims(0))
    given = result[max(len(result) - node.rank(4), 0) :].rjust(node.rank(4), ".")
    return Signature([sliced, "", "", "", given], [sliced], broadcasts=True, dims=node.dims(0))


def _sliced_labels(node: Node, dims: Any) -> tuple[str, str]:
    """The labels of what inputs 1 to 3 slice, and of the slice. An end may pass a share's."""
    begin, end, strides = node.entries(1), node.entries(2), node.entries(3)
    masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    from_start, to_end, ellipsis, new_axis, shrinks = (
        [bool(node.attr(name) >> at & 1) for at in range(len(begin))] for name in masks
    )
    labels, before, after = letters(len(dims)), "", ""
    for at in range(len(begin)):
        axis = len(before)
        if ellipsis[at]:
            count = len(dims) - axis - new_axis[at + 1 :].count(False)
            before, after = (
                before + labels[axis : axis + count],
                after + labels[axis : axis + count],
            )
        elif new_axis[at]:
            after += "."
        elif shrinks[at]:
            before += "."
        else:
            length: Dim = dims[axis]
            is_all = (from_start[at] or begin[at] == 0) and (
                to_end[at] or sizes.equal(end[at], length)
            )
            label = labels[axis] if is_all and strides[at] == 1 else "."
            before, after = before + label, after + label
    return before + labels[len(before) :], after + labels[len(before) :]
