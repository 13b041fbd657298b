"""Who is in the cluster."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from shared_vars._tf import cluster

_TRAINING_JOBS = ("chief", "worker")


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
        spec = cluster.spec_of(resolver)
        task = resolver.task_type, resolver.task_id
        if not spec.jobs or task[0] not in _TRAINING_JOBS or task[1] is None:
            return None
        jobs = [job for job in _TRAINING_JOBS if job in spec.jobs]
        tasks = tuple((job, index) for job in jobs for index in spec.task_indices(job))
        if task not in tasks:
            raise ValueError(
                f"This process is {task[0]} {task[1]}, but the cluster has no such task: "
                f"{spec.as_dict()}. Check 'task' in TF_CONFIG."
            )
        addresses = tuple(spec.task_address(*each) for each in tasks)
        return cls(tasks, addresses, tasks.index(task)) if len(tasks) > 1 else None

    def name(self, rank: int) -> str:
        job, index = self.tasks[rank]
        return job if job == "chief" else f"{job} {index}"


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    several = any(mark in host for mark in ",; ")
    if several or not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"A worker's address is 'host:port', not {address!r}.")
    return host.strip("[]"), int(port)
