"""The replica context in which one trace is made for many replicas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from shared_vars._tf import autograph, func_graphs, variable_makers
from shared_vars.collectives import nested
from shared_vars.optimizers.joint_updates import JointUpdate
from shared_vars.shared_traces.refusal import CannotShare

_MAKES_VARIABLES = "it makes variables"


class Deferred(NamedTuple):
    """An update that the step submitted when the trace had `position` ops."""

    update: JointUpdate
    tensors: list[Any]
    position: int


class AnyReplica(tf.distribute.ReplicaContext):
    """Stands for every replica, and ends the trace if the step needs to know which one it is.

    Args:
        strategy: The strategy.
        traced_replica: The local index of the replica whose variables the trace will capture.
        number: The replica's id, as an input of the trace.
    """

    def __init__(self, strategy: Any, traced_replica: int, number: Any) -> None:
        super().__init__(strategy, strategy.extended._get_replica_id_in_sync_group(traced_replica))
        self._replica_id_in_sync_group = number
        self._graph = tf.compat.v1.get_default_graph()
        self.deferred: list[Deferred] = []
        self.refusal: CannotShare | None = None

    def refuse(self, reason: str) -> NoReturn:
        """Ends the trace. The reason is kept, in case a bare `except` catches it."""
        self.refusal = CannotShare(reason)
        raise self.refusal

    @autograph.unconverted
    def create_variable(self, next_creator: Any, **kwargs: Any) -> Any:
        """A variable creator. The ops that initialize a variable must run only once."""
        if not (variable_makers.deferred_variables() and tf.executing_eagerly()):
            self.refuse(_MAKES_VARIABLES)
        # Keras 3 has marked these variables' layers as built, and would never try them again.
        self.refusal = CannotShare(_MAKES_VARIABLES)
        return next_creator(**kwargs)

    def can_defer(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph

    @autograph.unconverted
    def defer(self, update: JointUpdate, tensors: Sequence[Any]) -> None:
        self.deferred.append(Deferred(update, list(tensors), self._graph.num_operations()))

    @autograph.unconverted
    def all_gather(self, value: Any, axis: Any, options: Any = None) -> Any:
        return nested.all_gather(self, value, axis, options)

    def _merge_call(self, merge_fn: Any, args: Any, kwargs: Any) -> NoReturn:
        self.refuse("it calls merge_call")

    @property
    def _replica_id(self) -> int:
        if not func_graphs.is_picking_own_part(func_graphs.caller_frame()):
            self.refuse("it reads the replica's index in Python")
        return self._local_replica_id

    @property
    def devices(self) -> NoReturn:
        self.refuse("it reads the replica's device")
