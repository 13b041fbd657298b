"""Work that the replicas hand over, to be done once for all devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute


@dataclasses.dataclass(frozen=True)
class JointUpdate:
    """An update of variables that gives the replicas nothing back, such as an optimizer's.

    Attributes:
        run: Called once, across replicas, with each local replica's list of tensors.
        variables: Every `tf.Variable` that `run` reads or writes, mirrored or not.
    """

    run: Callable[[Sequence[Sequence[Any]]], None]
    variables: Sequence[Any]


def possible() -> bool:
    """Whether the replica that is running can `submit` here."""
    context = tf.distribute.get_replica_context()
    if hasattr(context, "can_defer"):
        return context.can_defer()
    return distribute.may_merge_call(context.strategy.extended)


def submit(update: JointUpdate, tensors: Sequence[Any]) -> None:
    """Hands over this replica's tensors or IndexedSlices. The first replica's `update` is run.

    A replica context that traces one step for all replicas has `can_defer` and `defer`, and runs
    the update after that step.
    """
    context = tf.distribute.get_replica_context()
    if hasattr(context, "defer"):
        context.defer(update, tensors)
    else:
        run_for_all(update.run, tensors)


def run_for_all(run: Callable[[Sequence[Sequence[Any]]], None], tensors: Sequence[Any]) -> None:
    """Waits for the other replicas, and has `run` called here and now with the tensors of all."""

    def merged(strategy: Any, tensors: Any) -> None:
        count = len(strategy.extended.worker_devices)
        run([distribute.select(index, tensors) for index in range(count)])

    tf.distribute.get_replica_context().merge_call(merged, (list(tensors),))
