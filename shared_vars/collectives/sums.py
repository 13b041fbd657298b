"""Mends the sums over replicas that TensorFlow refuses, or that Grappler breaks inside a cond.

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
    return stock(
        reduce_op, tf.nest.map_structure(_with_one_term_kept, value), destinations, options
    )


def batch_reduce_to(extended: Any, stock: Any, reduce_op: Any, pairs: Any, options: Any) -> Any:
    """`StrategyExtended.batch_reduce_to`, likewise."""
    pairs = [_with_a_device(extended, *pair) for pair in pairs]
    results, together = {}, []
    for at, (value, where) in enumerate(pairs):
        if not internals.reduces_with_collectives(extended, value):
            pairs[at] = _with_one_term_kept(value), where
        # MirroredStrategy sums int32 on the host, and refuses a batch in which it is not alone.
        if internals.sums_on_host(extended, value):
            (results[at],) = stock(reduce_op, [pairs[at]], options)
        else:
            together.append(at)
    if together:
        results.update(zip(together, stock(reduce_op, [pairs[at] for at in together], options)))
    return [results[at] for at in range(len(pairs))]


def _with_a_device(extended: Any, value: Any, where: Any) -> tuple[Any, Any]:
    """A lone replica may reduce an argument of the step, for which TensorFlow finds no device."""
    devices = extended.worker_devices
    if isinstance(where, str) and not where and tf.is_symbolic_tensor(value) and len(devices) == 1:
        with tf.device(devices[0]):
            return tf.identity(value), devices[0]
    return value, where


def _with_one_term_kept(value: Any) -> Any:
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
