"""Sharing among the replicas of one `strategy.run`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from shared_vars.sharing import creator
from shared_vars.sharing.matching import Claims
from shared_vars.sharing.report import SharingReport

ReplicaScope = Callable[[int], contextlib.AbstractContextManager[Any]]


class RunSharing:
    """Gives each `run` a store of its own, and keeps nothing of it but the report."""

    report = SharingReport.of([], if_empty="No replica has created a variable.")

    @contextlib.contextmanager
    def run(self) -> Iterator[ReplicaScope]:
        """Yields a function from a replica's local index to the scope that it runs in."""
        storage = creator.OwnStorage()
        try:
            yield functools.partial(_replica_scope, storage)
        finally:
            if records := storage.index().live_records():
                self.report = SharingReport.of(records)
                storage.clear()


@contextlib.contextmanager
def _replica_scope(storage: creator.OwnStorage, replica: int) -> Iterator[None]:
    if replica == 0:
        with tf.variable_creator_scope(creator.storing(storage)):
            yield
        return
    progress = {replica: Claims(storage.index(), replica, will_confirm=True)}
    try:
        with tf.variable_creator_scope(creator.reusing(storage, replica, progress)):
            yield
        progress[replica].confirm()
    finally:
        progress.clear()  # A traced graph keeps the creator, which must not keep the variables.
