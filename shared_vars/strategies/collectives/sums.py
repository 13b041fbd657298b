"""Keeps Grappler from breaking a sum over replicas inside a cond.

When every term of a sum is one tensor, Grappler multiplies it by a new constant. If that tensor is
an input of a cond's true branch, it ties the constant to the false branch, and the step returns an
empty tensor without an error. One term behind an Identity that must stay prevents this.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars._tf import collective_internals as internals


def reduce_to(
    extended: Any, stock: Any, reduce_op: Any, value: Any, destinations: Any, options: Any
) -> Any:
    """`StrategyExtended.reduce_to`. `stock` is TensorFlow's, and takes the same arguments."""
    return stock(reduce_op, tf.nest.map_structure(_guarded, value), destinations, options)


def batch_reduce_to(extended: Any, stock: Any, reduce_op: Any, pairs: Any, options: Any) -> Any:
    """`StrategyExtended.batch_reduce_to`, likewise."""
    pairs = [
        (x if internals.reduces_with_collectives(extended, x) else _guarded(x), where)
        for x, where in pairs
    ]
    return stock(reduce_op, pairs, options)


def _guarded(value: Any) -> Any:
    if not (tf.inside_function() and isinstance(value, internals.PerReplica)):
        return value
    *others, last = value.values
    if not others or not tf.is_symbolic_tensor(last):
        return value
    # Grappler adds the terms in the order of their names, so this one sorts where `last` did.
    with tf.compat.v1.get_default_graph().name_scope(None), tf.device(last.device):
        last = tf.identity(last, name=f"{last.op.name}_term")
    internals.keep_in_graph(last)
    return internals.PerReplica([*others, last])
