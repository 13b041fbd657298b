"""Private parts of `tf.distribute`: replicas, their threads and their variables."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import (
    cross_device_ops,
    cross_device_utils,
    distribute_lib,
    distribute_utils,
    values,
    values_util,
)
from tensorflow.python.eager import context, executor
from tensorflow.python.eager.polymorphic_function import transform
from tensorflow.python.ops import control_flow_v2_func_graphs
from tensorflow.python.saved_model import save_context

_replica_thread = threading.local()


def plain_variable_of(handle: Any) -> Any:
    """The variable, or the copy of a mirrored one, that has this handle. None if unknown."""
    return getattr(handle, "_parent_trackable", lambda: None)()


def owner(handle: Any) -> Any:
    """The strategy in whose scope a variable was made, if any, given the variable's handle."""
    return getattr(plain_variable_of(handle), "_distribute_strategy", None)


def is_default(strategy: Any) -> bool:
    """True for the strategy that is in force outside every scope."""
    return strategy is distribute_lib._get_default_strategy()


def replica_index() -> int:
    """The position among this worker's devices of the replica that is running."""
    return values_util.get_current_replica_id_as_int()


def current_device_of(strategy: Any) -> int | None:
    """The position of the device for which a replica, an `update` or `as_device` is running."""
    return replica_index() if in_replica_of(strategy) else distribute_lib.get_update_replica_id()


def is_first_worker(extended: Any) -> bool:
    return extended._get_replica_id_in_sync_group(0) == 0


def replica_count(strategy: Any) -> int:
    """`num_replicas_in_sync`, for our own use."""
    return strategy.extended._num_replicas_in_sync


def is_asking_for_itself() -> bool:
    """In `num_replicas_in_sync`, whether `tf.distribute` is counting a variable's real copies."""
    return sys._getframe(2).f_globals["__name__"].startswith("tensorflow.python.distribute.values")


def has_several_workers(strategy: Any) -> bool:
    """Whether some of the replicas are in other processes."""
    return replica_count(strategy) > len(strategy.extended.worker_devices)


def worker_index(extended: Any) -> int:
    return getattr(extended, "_id_in_cluster", 0)


def first_launcher(extended: Any) -> Any:
    """What starts collectives on this worker's first device."""
    return collective_ops(extended)._launchers[0]


def in_replicas_own_graph() -> bool:
    """False in a function, cond or loop that a replica opened, where `merge_call` cannot run."""
    thread = threading.current_thread()
    return getattr(thread, "graph", None) is tf.compat.v1.get_default_graph()


def is_branch(graph: Any) -> bool:
    """Whether a graph is one branch of a cond."""
    return isinstance(graph, control_flow_v2_func_graphs.CondBranchFuncGraph)


def is_exporting() -> bool:
    """Whether `tf.saved_model.save` is tracing a function, in this thread or in its starter."""
    inherited = getattr(_replica_thread, "is_exporting", False)
    return not tf.executing_eagerly() and (inherited or save_context.in_save_context())


def inherit_export(exporting: bool) -> None:
    """Tells a replica's thread what `is_exporting` said in the thread that started it."""
    _replica_thread.is_exporting = exporting


def select(index: int, structure: Any) -> Any:
    """The structure with each distributed value, other than a variable, replaced by one part."""
    return distribute_utils.select_replica(index, structure)


def copy_on(index: int, variable: Any) -> Any:
    """One device's copy of a variable, or the variable itself if it has no copies."""
    return variable.values[index] if isinstance(variable, values.DistributedVariable) else variable


def per_replica_spec(spec: Any, replicas: int) -> Any:
    """The type of a distributed value whose parts all have the type `spec`."""
    return values.PerReplicaSpec(*[spec] * replicas)


def per_replica(parts: Any) -> Any:
    """One distributed value from each local replica's part."""
    return values.PerReplica(parts)


@contextlib.contextmanager
def as_device(strategy: Any, index: int) -> Iterator[None]:
    """Code in this scope runs on one device, and reads and writes that device's copies alone."""
    mode = distribute_lib._CrossReplicaThreadMode(strategy)
    mode.only_device = index
    distribute_lib._push_per_thread_mode(mode)
    try:
        device = strategy.extended.worker_devices[index]
        with tf.device(device), distribute_lib.UpdateContext(index):
            yield
    finally:
        distribute_lib._pop_per_thread_mode()


def only_device() -> int | None:
    """The position of the device that `as_device` has selected, if any."""
    return getattr(distribute_lib._get_per_thread_mode(), "only_device", None)


def in_replica_of(strategy: Any) -> bool:
    """Whether the caller is inside this strategy's `run`, and not inside a `merge_call`."""
    replica = tf.distribute.get_replica_context()
    return replica is not None and replica.strategy is strategy and not is_default(strategy)


def collective_ops(extended: Any) -> Any:
    """The strategy's CollectiveAllReduce over all its replicas, if it has one."""
    ops = getattr(extended, "_collective_ops", getattr(extended, "_cross_device_ops", None))
    return ops if isinstance(ops, cross_device_ops.CollectiveAllReduce) else None


def launcher(extended: Any) -> Any:
    """What starts collectives on the device of the replica that is running."""
    return collective_ops(extended)._launchers[replica_index()]


def ordering_tokens(extended: Any) -> list[Any]:
    """For each device, the handle that its traced collectives take to stay in order."""
    return [each._get_ordering_token() for each in collective_ops(extended)._launchers]


def communication_options(extended: Any, options: Any) -> Any:
    """The strategy's options, overridden by those of one call."""
    return extended._communication_options.merge(options)


def packs(tensors: list[Any], options: Any) -> list[list[Any]]:
    """The tensors, in order, in groups of about `options.bytes_per_pack`."""
    return cross_device_utils.group_by_size(tensors, options.bytes_per_pack) if tensors else []


def chooses_its_reductions(extended: Any) -> bool:
    """Whether the user has given the strategy `cross_device_ops`."""
    return extended._cross_device_ops is not collective_ops(extended)


def may_merge_call(extended: Any) -> bool:
    """Whether TensorFlow and Keras would use `merge_call` here."""
    return extended._use_merge_call()


def asynchronously() -> contextlib.AbstractContextManager[Any]:
    """In this scope eager calls return at once. Leaving it waits for them."""
    return context.executor_scope(executor.new_executor(enable_async=True))


def watch_traces(callback: Callable[[Any], None]) -> None:
    """Shows `callback` every concrete function traced from now on."""
    if callback not in transform.CONCRETE_FUNCTION_CALLBACKS:
        transform.CONCRETE_FUNCTION_CALLBACKS.append(callback)


def agreed_value(extended: Any, device: str, arguments: dict[str, Any]) -> Any:
    """A new variable's first value on `device`. With several workers, it is the chief's."""
    value = extended._get_variable_creator_initial_value(0, device, None, **arguments)
    return value() if callable(value) else value


def leave_global_collections(variable: Any) -> None:
    """A variable mirrored during a trace lands in TF1's collections, which would never free it."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graph = graph.outer_graph
    keys = tf.compat.v1.GraphKeys
    for key in (keys.GLOBAL_VARIABLES, keys.TRAINABLE_VARIABLES):
        collection = graph.get_collection_ref(key)
        if collection and collection[-1] is variable:
            collection.pop()
