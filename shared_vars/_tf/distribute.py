"""Private parts of `tf.distribute`: replicas, their threads and their variables."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, distribute_utils, values, values_util
from tensorflow.python.saved_model import save_context


def owner(handle: Any) -> Any:
    """The strategy in whose scope a variable was made, if any, given the variable's handle."""
    variable = getattr(handle, "_parent_trackable", lambda: None)()
    return getattr(variable, "_distribute_strategy", None)


def is_default(strategy: Any) -> bool:
    """True for the strategy that is in force outside every scope."""
    return strategy is distribute_lib._get_default_strategy()


def replica_index() -> int:
    """The position among this worker's devices of the replica that is running."""
    return values_util.get_current_replica_id_as_int()


def updated_replica() -> int | None:
    """The position of the device whose copies `update` or `as_device` has selected."""
    return distribute_lib.get_update_replica_id()


def in_replicas_own_graph() -> bool:
    """False in a function, cond or loop that a replica opened, where `merge_call` cannot run."""
    thread = threading.current_thread()
    return getattr(thread, "graph", None) is tf.compat.v1.get_default_graph()


def is_exporting() -> bool:
    """Whether `tf.saved_model.save` is tracing."""
    return save_context.in_save_context()


def select(index: int, structure: Any) -> Any:
    """The structure with each distributed value replaced by one replica's part."""
    return distribute_utils.select_replica(index, structure)


def per_replica(parts: Any) -> Any:
    """One distributed value from each local replica's part."""
    return values.PerReplica(parts)


@contextlib.contextmanager
def as_device(strategy: Any, index: int) -> Iterator[None]:
    """Code in this scope runs on one device, and reads and writes that device's copies alone."""
    distribute_lib._push_per_thread_mode(distribute_lib._CrossReplicaThreadMode(strategy))
    try:
        device = strategy.extended.worker_devices[index]
        with tf.device(device), distribute_lib.UpdateContext(index):
            yield
    finally:
        distribute_lib._pop_per_thread_mode()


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
