"""Refuses a mistyped TF_CONFIG, which TensorFlow would often take for a cluster of one."""

from __future__ import annotations

import json
import os
from typing import Any

from shared_vars.workers.roster import host_and_port

_JOBS = ("chief", "worker", "evaluator", "ps")
# What a platform may set for a process that is in no cluster.
_KEYS_WITHOUT_CLUSTER = ("environment", "job", "rpc_layer", "session_master")
_EXAMPLE = (
    '{"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", "index": 0}}'
)


def check(task_type: str | None = None, task_id: int | None = None) -> None:
    """Raises a ValueError that names the fault. The arguments stand in for the variable's task."""
    text = os.environ.get("TF_CONFIG", "{}")
    try:
        _check(json.loads(text, object_pairs_hook=_without_repeats), task_type, task_id)
    except ValueError as error:
        cause = f"It is not JSON: {error}." if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(
            f"TF_CONFIG is wrong. {cause}\n  found:    {text}\n  expected: {_EXAMPLE}\n"
            "To train in one process, leave TF_CONFIG unset."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"It has the key {key!r} twice.")
    return dict(pairs)


def _check(config: Any, task_type: str | None, task_id: int | None) -> None:
    if not isinstance(config, dict):
        raise ValueError("It must be a JSON object.")
    if "cluster" not in config:
        others = [key for key in config if key not in _KEYS_WITHOUT_CLUSTER]
        if others:
            raise ValueError(f"It has no 'cluster', only {', '.join(map(repr, others))}.")
        return
    jobs = config["cluster"]
    if not (isinstance(jobs, dict) and jobs):
        raise ValueError("Its 'cluster' must be an object that lists the addresses of each job.")
    for job, tasks in jobs.items():
        _check_job(job, tasks)
    task = config.get("task", {})
    if not isinstance(task, dict):
        raise ValueError("Its 'task' must be an object.")
    job, index = task.get("type", task_type), task.get("index", task_id)
    if job is None or not str(index).isdecimal():
        raise ValueError("It needs a 'task' with a 'type', and an 'index' of 0 or more.")
    # An evaluator works alone, so the cluster need not list it.
    if job != "evaluator" and job not in list(jobs):
        raise ValueError(f"Its task has the type {job!r}, but its cluster has no such job.")


def _check_job(job: str, tasks: Any) -> None:
    if job not in _JOBS:
        raise ValueError(f"Its cluster has the job {job!r}, which is not one of {_JOBS}.")
    if not isinstance(tasks, (list, dict)):
        raise ValueError(f"Its job {job!r} must be a list of addresses.")
    for address in tasks.values() if isinstance(tasks, dict) else tasks:
        host_and_port(str(address))
