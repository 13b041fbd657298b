"""Sharing among the replicas of one `strategy.run`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from shared_vars.sharing.store import VariableStore, make_fn

ReplicaScope = Callable[[int], contextlib.AbstractContextManager[Any]]


class RunSharing:
    """Gives each `run` a store of its own, and keeps nothing of it but the report."""

    report = "No replica has created a variable."

    @contextlib.contextmanager
    def run(self) -> Iterator[ReplicaScope]:
        """Yields a function from a replica's local index to the scope that it runs in."""
        store = VariableStore()
        try:
            yield lambda replica: tf.variable_creator_scope(make_fn(store, replica))
        finally:
            if len(store):
                self.report = store.report()
                store.clear()
