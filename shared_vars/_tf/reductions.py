"""Keeps Grappler from breaking a sum over replicas inside a cond.

When every term of a sum is one tensor, Grappler multiplies it by a new constant. If that tensor is
an input of a cond's true branch, it ties the constant to the false branch, and the step returns an
empty tensor without an error. One term behind an Identity that must stay prevents this.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import cross_device_ops, values

from shared_vars._tf.classes import mix_in
from shared_vars._tf.protos import AttrValue


def guard_sums(extended: Any) -> None:
    mix_in(extended, _GuardedSums)


class _GuardedSums:
    """For a StrategyExtended."""

    def _reduce_to(self, reduce_op: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        value = tf.nest.map_structure(_guarded, value)
        return super()._reduce_to(reduce_op, value, *args, **kwargs)  # type: ignore[misc]

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = [(x if self._is_collective(x) else _guarded(x), where) for x, where in pairs]
        return super()._batch_reduce_to(reduce_op, pairs, *args, **kwargs)  # type: ignore[misc]

    def _is_collective(self, value: Any) -> bool:
        choose = getattr(self, "_get_cross_device_ops", lambda _: None)
        return isinstance(choose(value), cross_device_ops.CollectiveAllReduce)


def _guarded(value: Any) -> Any:
    if not (tf.inside_function() and isinstance(value, values.PerReplica)):
        return value
    *others, last = value.values
    if not others or not tf.is_symbolic_tensor(last):
        return value
    # Grappler adds the terms in the order of their names, so this one sorts where `last` did.
    with tf.compat.v1.get_default_graph().name_scope(None), tf.device(last.device):
        last = tf.identity(last, name=f"{last.op.name}_term")
    last.op._set_attr("_grappler_do_not_remove", AttrValue(b=True))
    return values.PerReplica([*others, last])
