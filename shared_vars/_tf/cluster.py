"""TensorFlow's coordination service, its collective groups, and its hook for initial values."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy, multi_worker_util
from tensorflow.python.eager import context

from shared_vars._tf.classes import added, mix_in

_TRAINING_JOBS = ("chief", "worker")
_CHIEF_ANSWERS_MS = 5000

# Takes a variable creator's arguments, and returns a check of that variable's initial value.
VariableCheck = Callable[[Mapping[str, Any]], Callable[[tf.Tensor], None]]


@dataclasses.dataclass(frozen=True)
class Roster:
    """The tasks that train together. The first is the chief."""

    tasks: tuple[tuple[str, int], ...]
    addresses: tuple[str, ...]
    rank: int

    @classmethod
    def of(cls, resolver: Any) -> Roster | None:
        """None if the task has no peers. Raises if the cluster is malformed or lacks the task."""
        if not isinstance(resolver, tf.distribute.cluster_resolver.ClusterResolver):
            return None
        cluster = multi_worker_util.normalize_cluster_spec(resolver.cluster_spec())
        task = resolver.task_type, resolver.task_id
        if not cluster.jobs or task[0] not in _TRAINING_JOBS or task[1] is None:
            return None
        jobs = [job for job in _TRAINING_JOBS if job in cluster.jobs]
        tasks = tuple((job, index) for job in jobs for index in cluster.task_indices(job))
        if task not in tasks:
            raise ValueError(
                f"This process is {task[0]} {task[1]}, but the cluster has no such task: "
                f"{cluster.as_dict()}. Check 'task' in TF_CONFIG."
            )
        addresses = tuple(cluster.task_address(*each) for each in tasks)
        return cls(tasks, addresses, tasks.index(task)) if len(tasks) > 1 else None

    def name(self, rank: int) -> str:
        job, index = self.tasks[rank]
        return job if job == "chief" else f"{job} {index}"


class OneServerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """Leaves the process's server alone if it already serves this cluster.

    TensorFlow resets it for each new strategy, and so drops the collectives in which faster workers
    already wait for this one.
    """

    def __init__(self, cluster_resolver: Any, communication_options: Any) -> None:
        if _serves(cluster_resolver):
            options = communication_options or tf.distribute.experimental.CommunicationOptions()
            extended = _OnRunningServer(self, cluster_resolver, options)
            tf.distribute.Strategy.__init__(self, extended)
        else:
            super().__init__(cluster_resolver, communication_options)


class _OnRunningServer(collective_all_reduce_strategy.CollectiveAllReduceExtended):
    _std_server_started = True
    _enable_check_health = False  # The coordination service has its own heartbeat.


def _serves(resolver: Any) -> bool:
    server = context.context()._collective_ops_server_def
    if server is None or not tf.executing_eagerly() or Roster.of(resolver) is None:
        return False
    cluster = multi_worker_util.normalize_cluster_spec(resolver.cluster_spec()).as_cluster_def()
    running = server.cluster, server.job_name, server.task_index
    return running == (cluster, resolver.task_type, resolver.task_id)


def runtime_started() -> bool:
    """Whether it is too late to set up a cluster."""
    return context.context()._context_handle is not None


def set_timeouts(roster: Roster, *, arrival: float, heartbeat: float) -> None:
    """Sets up the coordination service, or keeps the one that the program has set up."""
    runtime = context.context()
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
    runtime = context.context()
    # If the service has failed or the chief is silent, heartbeats tell the others.
    with contextlib.suppress(tf.errors.OpError):
        # A report has no deadline, so first see that the chief answers.
        chief = "/job:{}/replica:0/task:{}".format(*roster.tasks[0])
        runtime.check_collective_ops_peer_health(chief, _CHIEF_ANSWERS_MS)
        runtime.report_error_to_cluster(tf.errors.UNAVAILABLE, reason)
    runtime.abort_collective_ops(tf.errors.UNAVAILABLE, reason)


def new_group(extended: Any) -> int:
    """A group key that the strategy's own collectives never use. All workers get the same."""
    return extended._collective_keys.get_group_key([__name__])


def check_new_variables(extended: Any, check: VariableCheck) -> None:
    """Runs `check` on each variable just before the chief broadcasts its initial value."""
    mix_in(extended, _CheckedVariables)
    extended._check_variable = check


class _CheckedVariables:
    """For a CollectiveAllReduceExtended."""

    def _get_variable_creator_initial_value(
        self: Any, replica_id: int, device: str, primary_var: Any, **kwargs: Any
    ) -> Any:
        stock = super()._get_variable_creator_initial_value  # type: ignore[misc]
        if replica_id > 0:
            return stock(replica_id, device, primary_var, **kwargs)
        check = self._check_variable(kwargs)

        def initial_value() -> tf.Tensor:
            with tf.device(device):
                value = kwargs["initial_value"]
                value = value() if callable(value) else value
                if isinstance(value, tf.__internal__.tracking.CheckpointInitialValue):
                    value = value.wrapped_value
                value = tf.convert_to_tensor(value, kwargs.get("dtype"))
                check(value)
                if tf.executing_eagerly():
                    return self._from_chief(value, device)
            return stock(replica_id, device, primary_var, **{**kwargs, "initial_value": value})()

        return initial_value

    @added
    def _from_chief(self: Any, value: tf.Tensor, device: str) -> tf.Tensor:
        """TensorFlow's broadcast has its key as an attribute, so it builds a kernel every time."""
        group = self._collective_keys.get_group_key([device])
        keys = {
            "group_size": self._num_workers,
            "group_key": group,
            "instance_key": self._collective_keys.get_instance_key(group, device),
        }
        if self._is_chief:
            tf.raw_ops.CollectiveBcastSendV2(input=value, **keys)
            return value
        return tf.raw_ops.CollectiveBcastRecvV2(shape=tf.shape(value), T=value.dtype, **keys)
