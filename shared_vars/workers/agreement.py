"""Checks that all workers make the same variables in the same order.

TensorFlow pairs variables across workers by order alone. Where they differ it hangs, fails without
naming a variable, or fills one layer with another's weights.

New variables wait in a batch, which is compared and given the chief's values in a fixed number of
exchanges. That happens before any of its variables is used, so nothing sees a worker's own value.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import first_use
from shared_vars.sharing import names, sites
from shared_vars.sharing.mismatch import VariableMismatchError
from shared_vars.workers.peers import BATCH_BYTES, Peers

_TRAITS = ("shape", "dtype", "trainable", "synchronization", "aggregation", "initializer")

Description = Mapping[str, str]


def stated_by(arguments: Mapping[str, Any]) -> Description:
    """What a variable creator's arguments say of the variable."""
    synchronization = tf.VariableSynchronization(arguments["synchronization"]).name
    aggregation = arguments.get("aggregation") or tf.VariableAggregation.NONE
    trainable = arguments.get("trainable")
    return {
        "path": names.variable_path(tf.get_current_name_scope(), arguments.get("name")),
        "source": sites.describe(sites.current_site()),
        "trainable": str(synchronization != "ON_READ" if trainable is None else trainable),
        "synchronization": synchronization,
        "aggregation": aggregation.name,
    }


@dataclasses.dataclass(frozen=True)
class _New:
    description: Description
    copies: Sequence[Any]
    size: int


class Agreement:
    """Compares new variables with their counterparts on the other workers."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._batch: list[_New] = []
        self._bytes = self._settled = 0
        self._lock = threading.RLock()
        self._settling = False
        peers.before_exchange = self.settle

    def add(self, stated: Description, value: tf.Tensor, copies: Sequence[Any]) -> None:
        """Takes the copies of a variable that has this worker's own initial value, `value`."""
        description = _completed(stated, value, "eager")
        size = value.shape.num_elements() * value.dtype.size
        with self._lock:
            self._batch.append(_New(description, copies, size))
            self._bytes += size
            for copy in copies:
                first_use.call_before_use(copy, self.settle)
            if self._bytes >= BATCH_BYTES:
                self.settle()

    def check_now(self, stated: Description, value: tf.Tensor) -> None:
        """For a variable whose initializer itself takes the chief's value."""
        with self._lock:
            self._batch.append(_New(_completed(stated, value, "traced"), (), 0))
            self.settle()

    def settle(self) -> None:
        """Checks the waiting variables, and gives them the chief's values."""
        with self._lock:
            if self._settling or not self._batch:
                return
            batch, self._settling = self._batch, True
            for new in batch:
                for copy in new.copies:
                    first_use.release(copy)
            try:
                with tf.init_scope():
                    while batch:  # Another worker may have ended its batch sooner.
                        batch = batch[self._settle_some(batch) :]
            finally:
                self._batch, self._bytes, self._settling = [], 0, False

    def _settle_some(self, batch: Sequence[_New]) -> int:
        """Settles those that all workers have made by now, and returns how many that is."""
        doing = f"making variable {self._settled + 1}, {_describe(batch[0].description)}"
        everyone = self._peers.exchange("variables", [new.description for new in batch], doing)
        count, problem = 0, None
        for made in zip(*everyone):
            self._settled += 1
            traits = [trait for trait in _TRAITS if len({each[trait] for each in made}) > 1]
            renamed = not all(_same_name(made[0]["path"], each["path"]) for each in made)
            if traits or renamed:
                problem = self._explain(self._settled, made, traits, renamed)
                break
            count += 1
        agreed = [new for new in batch[:count] if new.size]
        reads = [functools.partial(_read, new.copies[0]) for new in agreed]
        for at, value in self._peers.from_chief(reads, doing):
            for copy in agreed[at].copies if self._peers.roster.rank else ():
                with tf.device(copy.device):
                    tf.raw_ops.AssignVariableOp(resource=copy.handle, value=tf.constant(value))
        if problem:
            raise VariableMismatchError(problem)
        return count

    def _explain(
        self, number: int, made: Sequence[Description], traits: Sequence[str], renamed: bool
    ) -> str:
        sides: dict[str, list[str]] = {}
        for rank, each in enumerate(made):
            rest = "".join(f", {t} {each[t]}" for t in traits if t not in ("shape", "dtype"))
            side = f"{_describe(each)}{rest}, at {each['source']}"
            sides.setdefault(side, []).append(self._peers.roster.name(rank))
        what = " and ".join(["name"] * renamed + list(traits))
        return "\n".join(
            [
                f"The workers' models first differ at variable {number}, in its {what}.",
                *(f"  {', '.join(workers)}: {side}" for side, workers in sides.items()),
                "Every worker must make the same variables in the same order. "
                "Make a variable that belongs to one worker outside the strategy's scope.",
            ]
        )


def _describe(variable: Description) -> str:
    return "'{path}' with shape {shape} and dtype {dtype}".format_map(variable)


def _same_name(first: str, second: str) -> bool:
    """Counters depend on what a process built before, and outer scopes on who called `build`."""
    first, second = names.without_counters(first), names.without_counters(second)
    return first in names.suffixes(second) or second in names.suffixes(first)


def _completed(stated: Description, value: tf.Tensor, initializer: str) -> Description:
    found = {"shape": str(value.shape), "dtype": value.dtype.name, "initializer": initializer}
    return {**stated, **found}


def _read(copy: Any) -> Any:
    with tf.device(copy.device):
        value = tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)
    return np.asarray(value.numpy(), copy.dtype.as_numpy_dtype)
