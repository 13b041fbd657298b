"""Reductions inside a function, cond or loop that a replica has opened.

TensorFlow reduces through `merge_call`, which needs all replicas in one graph. In a nested graph
each replica starts its own collective instead, and TensorFlow matches them when the step runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars._tf import collective_internals as internals
from shared_vars._tf import distribute


def applies(extended: Any) -> bool:
    """Whether a replica of this strategy is tracing a nested graph."""
    replica = tf.distribute.get_replica_context()
    return (
        replica is not None
        and replica.strategy.extended is extended
        and tf.inside_function()
        and not tf.executing_eagerly()
        and not distribute.in_replicas_own_graph()
        and tf.compat.v1.executing_eagerly_outside_functions()
    )


def all_reduce(extended: Any, reduce_op: Any, value: Any, options: Any) -> Any:
    """The sum or mean over all replicas of a nest of tensors and IndexedSlices."""
    leaves = [
        leaf if isinstance(leaf, tf.IndexedSlices) else tf.convert_to_tensor(leaf)
        for leaf in tf.nest.flatten(value)
    ]
    count = tf.distribute.get_replica_context().num_replicas_in_sync
    if count == 1:
        return tf.nest.pack_sequence_as(value, [tf.identity(leaf) for leaf in leaves])
    launcher, options = _launcher(extended, options)
    leaves = _outside_loop_frames(lambda: _sums(launcher, leaves, options))
    if reduce_op == tf.distribute.ReduceOp.MEAN:
        leaves = [_divided(leaf, count) for leaf in leaves]
    return tf.nest.pack_sequence_as(value, leaves)


def all_gather(replica: Any, value: Any, axis: int, options: Any) -> Any:
    """`ReplicaContext.all_gather`, with its gradient."""
    if replica.num_replicas_in_sync == 1:
        return tf.nest.map_structure(tf.identity, value)
    launcher, options = _launcher(replica.strategy.extended, options)

    @tf.custom_gradient
    def gather(part: tf.Tensor) -> Any:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            total = replica.all_reduce("SUM", tf.convert_to_tensor(upstream))
            length = tf.shape(part)[axis]
            lengths = replica.all_gather(length[tf.newaxis], 0)
            start = tf.reduce_sum(lengths[: replica.replica_id_in_sync_group])
            return tf.gather(total, tf.range(start, start + length), axis=axis)

        return _outside_loop_frames(lambda: launcher.all_gather(part, axis, options)), gradient

    return tf.nest.map_structure(lambda leaf: gather(tf.convert_to_tensor(leaf)), value)


def is_assigned_from_first_replica(variable: Any) -> bool:
    """Whether an assign in a replica gives all copies of the variable the first replica's value."""
    return (
        isinstance(variable, tf.distribute.DistributedValues)
        and variable.aggregation == tf.VariableAggregation.ONLY_FIRST_REPLICA
        and variable.synchronization != tf.VariableSynchronization.ON_READ
    )


def first_replicas_value(value: Any, dtype: tf.DType) -> Any:
    """On every replica, the value that the first has. A Python value is converted to `dtype`."""
    if not tf.is_tensor(value):
        if internals.in_xla(tf.compat.v1.get_default_graph()):
            return value  # XLA has no gather.
        value = tf.convert_to_tensor(value, dtype)
    replica = tf.distribute.get_replica_context()
    first = tf.equal(replica.replica_id_in_sync_group, 0)
    if isinstance(value, tf.IndexedSlices):
        count = tf.where(first, tf.size(value.indices), 0)
        own = tf.IndexedSlices(value.values[:count], value.indices[:count], value.dense_shape)
        return replica.all_reduce("SUM", own)
    return replica.all_gather(tf.expand_dims(value, 0), 0)[0]


def has_collectives(extended: Any, concrete: Any) -> bool:
    """Whether a function that has just been traced holds one replica's side of a collective."""
    if tf.distribute.get_replica_context() is None:
        return False
    tokens = set(map(id, distribute.ordering_tokens(extended)))
    return not tokens.isdisjoint(map(id, concrete.graph.external_captures))


def call_together(concrete: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls such a function without waiting for it until the other replicas have called theirs.

    In an eager `run` the replicas take turns, so the first would wait for ever in its collective.
    """
    if not (tf.executing_eagerly() and distribute.in_replicas_own_graph()):
        return call(*args, **kwargs)
    replica = tf.distribute.get_replica_context()
    with distribute.asynchronously():
        result = call(*args, **kwargs)
        replica.merge_call(lambda _: None)
    # This replica may go on to read a slot that another updates.
    replica.merge_call(lambda _: None)
    return result


def _launcher(extended: Any, options: Any) -> tuple[Any, Any]:
    graph = tf.compat.v1.get_default_graph()
    while graph.outer_graph.building_function:
        graph = graph.outer_graph
    # A tape calls a function's gradient without the hook that `call_together` needs.
    if getattr(threading.current_thread(), "in_eager", False) and "__backward" in graph.name:
        raise RuntimeError(
            "A tape in an eager replica cannot differentiate a tf.function that reduces across "
            "replicas. Put the call of strategy.run inside a tf.function."
        )
    return distribute.launcher(extended), distribute.communication_options(extended, options)


def _outside_loop_frames(launch: Callable[[], Any]) -> Any:
    """Calls `launch`, in a function of its own if it may end up in a loop.

    The name of a running collective includes its loop's, and each replica's loop has another.
    """
    graph = tf.compat.v1.get_default_graph()
    while distribute.is_branch(graph):
        graph = graph.outer_graph
    if graph is getattr(threading.current_thread(), "graph", None):
        return launch()
    return tf.function(launch, autograph=False, experimental_attributes={"_noinline": True})()


def _sums(launcher: Any, leaves: list[Any], options: Any) -> list[Any]:
    """Dense values go together, in packs of the size that the options ask for."""
    dense = [leaf for leaf in leaves if not isinstance(leaf, tf.IndexedSlices)]
    if len(dense) == 1:
        totals = iter([launcher.all_reduce(dense[0], options=options)])
    else:
        totals = iter(launcher.batch_all_reduce(distribute.packs(dense, options), options))
    sums = []
    for leaf in leaves:
        if isinstance(leaf, tf.IndexedSlices):
            sums.append(launcher.all_reduce_indexed_slices(leaf, options))
        else:
            sums.append(next(totals))
            sums[-1].set_shape(leaf.shape)
    return sums


def _divided(total: Any, count: int) -> Any:
    if isinstance(total, tf.IndexedSlices):
        return tf.IndexedSlices(total.values / count, total.indices, total.dense_shape)
    return total / count
