"""Draws of random numbers."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import Split
from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.programs.values import Value
from shared_vars.partition.rules.signatures import Signature, letters, rule

_PHILOX, _ANY_ALGORITHM = 1, 3
_SAMPLES_FOR_EACH_TRUNCATED = 256  # The kernel sets so many aside, as it may reject some.


@rule("""
    StatelessRandomNormalV2 StatelessRandomUniformIntV2 StatelessRandomUniformV2
    StatelessTruncatedNormalV2
""")
def _stateless(node: Node) -> Signature:
    """Philox computes each group of numbers from a counter, so a replica can start at its own.

    XLA lays its numbers out in another way, so there a replica draws them all.
    """
    dims, share, dtype = node.entries(0), node.program.share, node.op.outputs[0].dtype
    can_skip = node.ints(3)[0] in (_PHILOX, _ANY_ALGORITHM) and not node.program.options.compiled
    axis = next((at for at, dim in enumerate(dims) if dim != 1), None) if can_skip else None
    labels = "".join(x if at == axis else "." for at, x in enumerate(letters(len(dims))))
    group = 2 if dtype.size == 8 else 4
    counts = group * _SAMPLES_FOR_EACH_TRUNCATED // 4 if "Truncated" in node.op.type else 1

    def emit(tensors: list[Any], label: str) -> list[Any]:
        shape, key, counter, *rest = tensors
        known = tf.get_static_value(shape)
        size = tf.reduce_prod(tf.cast(shape, tf.int64)) if known is None else int(known.prod())
        per_row = (
            size // share.held if isinstance(size, int) and isinstance(share.held, int) else None
        )
        each = per_row or size // tf.cast(share.held, tf.int64)
        first = tf.cast(share.start, tf.int64) * each
        counter = _advanced(counter, first // group * counts)
        if per_row is not None and per_row % group == 0:
            return node.copy([shape, key, counter, *rest]).outputs
        # Up to a group more is drawn, and the numbers before the replica's first are dropped.
        longer = tf.cast([size + group - 1], shape.dtype)
        (drawn,) = node.copy([longer, key, counter, *rest]).outputs
        return [tf.reshape(tf.slice(drawn, [first % group], tf.cast([size], tf.int64)), shape)]

    return Signature([], [labels], shapes={0: labels}, dims=dims, emit=emit)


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
