"""Draws of random numbers."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import Blocks, Layout, Split
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.share import rescaled
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules.signatures import rule

_PHILOX, _ANY_ALGORITHM = 1, 3
_SAMPLES_FOR_EACH_TRUNCATED = 256  # The kernel sets so many aside, as it may reject some.


@rule("""
    StatelessRandomNormalV2 StatelessRandomUniformIntV2 StatelessRandomUniformV2
    StatelessTruncatedNormalV2
""")
def _stateless(node: Node) -> list[Value]:
    """Philox computes each group of numbers from a counter, so a replica can start at its own.

    XLA lays its numbers out in another way, so there a replica draws them all.
    """
    dims, share = node.entries(0), node.program.share
    can_skip = node.ints(3)[0] in (_PHILOX, _ANY_ALGORITHM) and not node.program.options.compiled
    axis = next((at for at, dim in enumerate(dims) if dim != 1), None)

    def own_part(layout: Layout, need: Need) -> Any:
        if not isinstance(layout, (Split, Blocks)) or layout.axis != axis:
            return None
        if not share.divides(dims[layout.axis], layout.count):
            return None
        shape = share.own_shape(node.whole(0), layout.axis)
        if isinstance(layout, Split):
            return _draw_rows(node, shape, share.start)
        block = rescaled(shape, layout.axis, layout.count, 1)
        starts = [at * share.total + share.start for at in range(layout.count)]
        return tf.concat([_draw_rows(node, block, start) for start in starts], axis)

    (value,) = node.run_whole([Facts(tuple(dims))])
    value.remake = own_part if can_skip else None
    return [value]


def _draw_rows(node: Node, shape: Any, start: Any) -> Any:
    """The numbers of as many rows as the replica holds, from row `start` on."""
    key, counter, *rest = map(node.whole, range(1, len(node.inputs)))
    held, known = node.program.share.held, tf.get_static_value(shape)
    group = 2 if node.op.outputs[0].dtype.size == 8 else 4
    counts = group * _SAMPLES_FOR_EACH_TRUNCATED // 4 if "Truncated" in node.op.type else 1
    size = tf.reduce_prod(tf.cast(shape, tf.int64)) if known is None else int(known.prod())
    each = size // (held if isinstance(held, int) else tf.cast(held, tf.int64))
    first = tf.cast(start, tf.int64) * each
    counter = _advanced(counter, first // group * counts)
    if isinstance(each, int) and each % group == 0:
        return node.copy([shape, key, counter, *rest]).outputs[0]
    # Up to a group more is drawn, and the numbers before the replica's first are dropped.
    longer = tf.cast([size + group - 1], shape.dtype)
    (drawn,) = node.copy([longer, key, counter, *rest]).outputs
    return tf.reshape(tf.slice(drawn, [first % group], tf.cast([size], tf.int64)), shape)


def _advanced(counter: Any, steps: Any) -> Any:
    """A counter of 128 bits, in two unsigned halves, moved on."""
    halves = tf.bitcast(counter, tf.int64)
    low = halves[0] + steps
    carry = tf.cast((halves[0] < 0) & (low >= 0), tf.int64)
    return tf.bitcast(tf.stack([low, halves[1] + carry]), tf.uint64)


@rule("RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal")
def _stateful(node: Node) -> list[Value] | None:
    """Without a seed any numbers are right, so each replica draws for its own rows.

    With one, the kernel keeps the state of one stream, and runs once.
    """
    dims, share = node.entries(0), node.program.share
    axis = next((at for at, dim in enumerate(dims) if share.divides(dim)), None)
    if axis is None or node.attr("seed") or node.attr("seed2") or node.program.options.compiled:
        return None
    shape, *bounds = map(node.whole, range(len(node.inputs)))
    (drawn,) = node.copy([share.own_shape(shape, axis), *bounds]).outputs
    return [node.result(0, Split(axis), drawn, Facts(tuple(dims)))]


@rule("Multinomial")
def _stateful_choice(node: Node) -> list[Value] | None:
    logits, options = node.inputs[0], node.program.options
    if logits.layout != Split(0) or node.attr("seed") or node.attr("seed2") or options.compiled:
        return None
    (drawn,) = node.copy([logits.get(Split(0), node.need), node.whole(1)]).outputs
    return [node.result(0, Split(0), drawn, Facts((node.dims(0)[0], None)))]


@rule("""
    StatelessMultinomial StatelessRandomBinomial StatelessRandomGammaV2 StatelessRandomGammaV3
    StatelessRandomPoisson
""")
def _with_parameters(node: Node) -> list[Value] | None:
    """A draw depends on its own parameters, and on its position in a way that is the kernel's own.

    So each replica draws for the whole batch, with its rows in their places, and keeps those.
    """
    share, is_choice = node.program.share, node.op.type == "StatelessMultinomial"
    dims = (node.dims(0)[0], None) if is_choice else tuple(node.entries(0))
    split = {at: x.layout.axis for at, x in enumerate(node.inputs) if isinstance(x.layout, Split)}
    axis = max((own + len(dims) - node.rank(at) for at, own in split.items()), default=-1)
    if axis < 0 or not isinstance(each := sizes.divided(dims[axis], share.batch_dim), int):
        return None
    for at, own in split.items():  # Each must be a parameter, with rows along the result's.
        lines_up = (own + len(dims) - node.rank(at), node.dims(at)[own]) == (axis, dims[axis])
        if not (lines_up and node.inputs[at].dtype.is_floating):
            return None
    first, count = share.start * each, share.held * each
    places = tf.clip_by_value(tf.range(share.total * each) - first, 0, count - 1)
    tensors = [
        tf.gather(x.get(x.layout, node.need), places, axis=split[at])
        if at in split
        else node.whole(at)
        for at, x in enumerate(node.inputs)
    ]
    drawn = tf.gather(node.copy(tensors).outputs[0], first + tf.range(count), axis=axis)
    node.program.on_rows.add(drawn.op)
    return [node.result(0, Split(axis), drawn, Facts(dims))]
