"""Ops that put several blocks of the batch's rows along one axis, or take them apart again.

A dilated convolution does so with SpaceToBatchND, and a GAN when it joins real and fake images.
`joined` and `parted` return None if the blocks do not line up with what the replicas hold.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import Blocks, Split, in_blocks
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.sizes import Dim
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules.signatures import rule


@rule("BatchToSpaceND SpaceToBatchND")
def _space_and_batch(node: Node) -> list[Value]:
    value, factor, (rows, *rest) = node.inputs[0], math.prod(node.ints(1)), node.dims(0)
    change = sizes.times if node.op.type == "SpaceToBatchND" else sizes.divided
    facts = Facts((change(rows, factor), *[None] * len(rest)))
    layout = value.layout
    held = layout.count if isinstance(layout, (Split, Blocks)) and layout.axis == 0 else None
    count = change(held, factor)
    if not isinstance(count, int):
        return node.run_whole([facts])
    op = node.copy([value.get(layout, node.need), node.whole(1), node.whole(2)])
    node.program.on_rows.add(op)
    return [node.result(0, in_blocks(0, count), op.outputs[0], facts)]


def joined(node: Node, axis: int, dims: Sequence[Dim]) -> list[Value] | None:
    """For a ConcatV2 of equally long tensors, along the axis that is split."""
    values, length = node.inputs[:-1], node.dims(0)[axis]
    are_equal = all(node.dims(at)[axis] == length for at in range(len(values)))
    if not are_equal or not node.program.share.divides(length):
        return None
    if all(x.layout != Split(axis) for x in values):
        return None
    op = node.copy([*(x.get(Split(axis), node.need) for x in values), node.whole(-1)])
    node.program.on_rows.add(op)
    return [node.result(0, in_blocks(axis, len(values)), op.outputs[0], Facts(tuple(dims)))]


def parted(node: Node, at: int, axis: int, spans: Sequence[tuple[Dim, Dim]]) -> list[Value] | None:
    """For an op whose outputs are blocks of an input. `spans` has the start and length of each."""
    value, dims = node.inputs[at], node.dims(at)
    if not isinstance(value.layout, Blocks) or value.layout.axis != axis:
        return None
    count = value.layout.count
    length = sizes.divided(dims[axis], count)
    starts = [sizes.times(length, number) for number in range(count)]
    if length is None or any(start not in starts or n != length for start, n in spans):
        return None
    blocks = tf.split(value.get(value.layout, node.need), count, axis)
    node.program.on_rows.add(blocks[0].op)
    facts = Facts((*dims[:axis], length, *dims[axis + 1 :]))
    return [
        node.result(output, Split(axis), blocks[starts.index(start)], facts)
        for output, (start, _) in enumerate(spans)
    ]
