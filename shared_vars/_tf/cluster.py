"""Private parts of TensorFlow's support for clusters."""

from __future__ import annotations

from typing import Any

from tensorflow.python.distribute import multi_worker_util
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager.context import context as runtime

__all__ = ["CollectiveAllReduceExtended", "runtime"]

_UNUSED_GROUP = 16


def spec_of(resolver: Any) -> Any:
    """A resolver's cluster as a `ClusterSpec`, in whichever form the resolver gives it."""
    return multi_worker_util.normalize_cluster_spec(resolver.cluster_spec())


def task_given_to(resolver: Any) -> tuple[str | None, int | None]:
    """The type and index that a `TFConfigClusterResolver` was given to use in place of its own."""
    return resolver._task_type, resolver._task_id


def running_server() -> Any:
    """The `ServerDef` of this process's server, or None."""
    return runtime()._collective_ops_server_def


def runtime_started() -> bool:
    """Whether it is too late to set up a cluster."""
    return runtime()._context_handle is not None


def new_group(extended: Any) -> int:
    """A group key that the strategy's own collectives never use. All workers get the same.

    The strategy's next free key would not do: a worker with one CPU has used fewer than others.
    """
    return min(extended._collective_keys._known_groups.values()) + _UNUSED_GROUP
