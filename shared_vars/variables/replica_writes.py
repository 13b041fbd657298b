"""Lets replicas write to a variable that only one device holds, as they would to a mirrored one.

Each replica writes to a copy of its own, and reads that copy from then on. When the run ends, or
the optimizer steps, the variable takes the copy of the first replica that wrote. So `assign_add(1)`
in every replica adds 1, and a write from a single replica is kept.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, runtime
from shared_vars.variables import scopes, virtual

# By strategy, a weak reference to each `ReplicaWrites`, in the order in which they were made.
_BY_STRATEGY: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class ReplicaWrites:
    """The replicas' copies of one variable. Each is a vector, empty unless it holds a write.

    Args:
        view: The variable, whose `storage` lies on one device.
        owner: That device's position.
        store: Writes a value to the storage.
    """

    def __init__(
        self, view: virtual.VirtualVariable, owner: int, store: Callable[[tf.Tensor], None]
    ) -> None:
        self._name, self._shape, self._owner, self._store = view.name, view.shape, owner, store

        def on_each_device(shape: list[Any], dtype: tf.DType) -> list[tf.Variable]:
            zeros = functools.partial(tf.zeros, [0] * len(shape), dtype)
            devices = view.strategy.extended.worker_devices
            with tf.init_scope():
                return [
                    runtime.plain_variable(zeros, x, name="written", shape=shape) for x in devices
                ]

        self._copies = on_each_device([None], view.dtype)
        self._pending = on_each_device([], tf.int64)  # 1 while the copy holds an unstored write.
        self._consumed = on_each_device([], tf.int64)  # How many `commit_own` has cleared.
        alive = [ref for ref in _BY_STRATEGY.get(view.strategy, ()) if ref() is not None]
        _BY_STRATEGY[view.strategy] = [*alive, weakref.ref(self)]

    def read(self, replica: int, stored: tf.Tensor) -> tf.Tensor:
        """What a replica sees, if the storage holds `stored`."""
        return self._first_of([self._copies[replica], tf.reshape(stored, [-1])])

    def write(self, replica: int, value: tf.Tensor) -> None:
        self._copies[replica].assign(tf.reshape(value, [-1]))
        self._pending[replica].assign(1)

    def commit(self) -> None:
        """Across replicas, stores the copy of the first replica that wrote, if any did."""
        if not _may_have_changed(self._pending):
            return
        pending = tf.stack([flag.read_value() for flag in self._pending])
        consumed = tf.stack([count.read_value() for count in self._consumed])
        for counter in (*self._pending, *self._consumed):
            counter.assign(0)
        message = (
            f"A replica wrote to '{self._name}' and replica {self._owner}, which holds it, did "
            "not. The optimizer then stepped inside a function, cond or loop, where that write "
            "could not reach it. Write from every replica, or make the strategy with pack=False."
        )
        tf.debugging.Assert(tf.reduce_max(consumed) <= consumed[self._owner], [message])

        self._store_first_if(tf.reduce_max(pending) > 0, self._copies)
        for copy in self._copies:
            _empty(copy)

    def commit_own(self, replica: int) -> None:
        """As `commit`, in a replica that cannot wait for the others: the owner's write is stored.

        The next `commit` fails if that has dropped a write which the owner did not make as well.
        """
        pending = self._pending[replica].read_value()
        self._pending[replica].assign(0)
        self._consumed[replica].assign_add(pending)
        if replica == self._owner:
            self._store_first_if(pending > 0, [self._copies[replica]])
        _empty(self._copies[replica])

    def _store_first_if(self, due: tf.Tensor, copies: list[tf.Variable]) -> None:
        tf.cond(due, lambda: self._store(self._first_of(copies)), lambda: None)

    def _first_of(self, vectors: list[Any]) -> tf.Tensor:
        """The first vector that is not empty, in the variable's shape."""
        joined = tf.concat([tf.convert_to_tensor(vector) for vector in vectors], 0)
        return tf.reshape(tf.slice(joined, [0], [self._shape.num_elements()]), self._shape)


def commit_all(strategy: Any) -> None:
    """Stores what the strategy's replicas have written. Call it when their run has ended."""
    if not distribute.is_exporting():
        alike = [refs for x, refs in _BY_STRATEGY.items() if scopes.are_alike(x, strategy)]
        for ref in itertools.chain(*alike):
            if (writes := ref()) is not None:
                writes.commit()


def _empty(copy: tf.Variable) -> None:
    copy.assign(tf.zeros([0], copy.dtype))


def _may_have_changed(variables: Iterable[tf.Variable]) -> bool:
    """False in a trace that has not used any of them so far."""
    if not tf.inside_function() or tf.executing_eagerly():
        return True
    captured = set(map(id, tf.compat.v1.get_default_graph().external_captures))
    return any(id(variable.handle) in captured for variable in variables)
