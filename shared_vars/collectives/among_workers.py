"""Sums among the first devices of all workers."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute
from shared_vars.collectives import keys


def sum_among_workers(extended: Any, vector: Any) -> Any:
    """In a trace, the sum of one vector from each worker. All must pass equally long ones."""
    device = extended.worker_devices[0]
    member = distribute.first_launcher(extended).member(None)
    if len(extended.worker_devices) > 1:
        member = dataclasses.replace(member, groups=keys.first_devices(member.groups, device))
    with tf.device(device):
        return member.sum(vector, compare_sizes=False)
