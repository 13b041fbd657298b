"""TensorFlow's coordination service, through which workers learn of each other's failures."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import tensorflow as tf

from shared_vars._tf import cluster
from shared_vars.workers.roster import Roster

_ANSWER_MS = 5000
_READ_MS = 1000
_FOLDER = "shared_vars/"


def set_timeouts(roster: Roster, *, arrival: float, heartbeat: float) -> None:
    """Sets up the coordination service, or keeps the one that the program has set up."""
    runtime = cluster.runtime()
    if runtime.coordination_service is not None:
        return
    runtime.configure_coordination_service(
        "standalone",
        service_leader="/job:{}/task:{}".format(*roster.tasks[0]),
        cluster_register_timeout_in_ms=math.ceil(arrival * 1000),
        heartbeat_timeout_in_ms=math.ceil(heartbeat * 1000),
    )
    config: Any = runtime.coordination_service
    jobs = [job for job, _ in roster.tasks]
    for job in dict.fromkeys(jobs):
        config.coordinated_job_list.add(name=job, num_tasks=jobs.count(job))
    # Without it, the tasks that have registered wait an hour for one that has not.
    if hasattr(config, "cluster_register_with_barrier"):
        config.cluster_register_with_barrier = True


def abort(roster: Roster, reason: str) -> None:
    """Fails every waiting and future collective, on all workers, with an UnavailableError."""
    runtime = cluster.runtime()
    # If the service has failed or the chief is silent, heartbeats tell the others.
    with contextlib.suppress(tf.errors.OpError):
        # A report has no deadline, so first see that the chief answers.
        chief = "/job:{}/replica:0/task:{}".format(*roster.tasks[0])
        runtime.check_collective_ops_peer_health(chief, _ANSWER_MS)
        runtime.report_error_to_cluster(tf.errors.UNAVAILABLE, reason)
    runtime.abort_collective_ops(tf.errors.UNAVAILABLE, reason)


def post(key: str, value: str) -> None:
    """Puts a value in the cluster's store, unless the key has one already."""
    with contextlib.suppress(tf.errors.AlreadyExistsError):
        cluster.runtime().set_config_key_value(_FOLDER + key, value)


def read(key: str, patience_ms: int = _READ_MS) -> str | None:
    """A value from the cluster's store, or None if none comes in time."""
    try:
        return cluster.runtime().get_config_key_value(_FOLDER + key, patience_ms)
    except tf.errors.DeadlineExceededError:
        return None


def remove(key: str) -> None:
    """Removes a key from the store."""
    cluster.runtime().delete_config_key_value(_FOLDER + key)
