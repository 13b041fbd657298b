"""A replica's share of a batch, and the ways to combine values from all shares.

A *whole* value covers the whole batch and is the same on every replica. Optimizers sum the
replicas' gradients, so each replica must differentiate a *part* of the loss: the replicas' parts,
and their gradients, add up to one device's. A whole value divided by the number of replicas is one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distribute, keras_training
from shared_vars.settings import Settings, settings_of

_thread = threading.local()


@dataclasses.dataclass
class Share:
    """What one replica knows while it runs a step. A dict that is keyed by `id` holds the object.

    Attributes:
        step: What all replicas know, a `corrected_step.Step`.
        data: The tensors that hold the replica's rows.
        rows: How many rows the replica has.
        total_rows: How many rows all replicas have, once that is known.
        known_rows: The same for single tensors of `data`, by their `id`.
        shows_wholes: Whether the running code expects one device's values, and not parts.
        graph: The graph that the step began in.
        has_asked: Whether the user's code has asked about the replicas.
        calls: The calls of layers and losses that have begun and not ended.
        added: For each tensor that a layer passed to `add_loss`, a `penalties.Added`.
        former_state: Each variable that a layer has assigned, with its value before that.
        results: For each tensor that a metric's `result` returned, the metric and its position.
        moments: For each BatchNormalization, what it has seen.
        divided: Each whole loss that was made a part, with the constant that it was multiplied by.
        output_weight: The weight with which an output's loss is logged, once that is known.
        keras_logs_next: Whether Keras's own step is about to log the loss.
    """

    step: Any
    data: list[Any]
    rows: Any
    total_rows: Any = None
    known_rows: dict[int, Any] = dataclasses.field(default_factory=dict)
    shows_wholes: bool = False
    graph: Any = dataclasses.field(default_factory=tf.compat.v1.get_default_graph)
    has_asked: bool = False
    calls: list[keras_training.Call] = dataclasses.field(default_factory=list)
    added: dict[int, Any] = dataclasses.field(default_factory=dict)
    former_state: dict[int, Any] = dataclasses.field(default_factory=dict)
    results: dict[int, Any] = dataclasses.field(default_factory=dict)
    moments: dict[int, Any] = dataclasses.field(default_factory=dict)
    divided: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    output_weight: Any = None
    keras_logs_next: bool = False

    @contextlib.contextmanager
    def showing_parts(self) -> Iterator[None]:
        """Losses are parts within this scope."""
        former, self.shows_wholes = self.shows_wholes, False
        try:
            yield
        finally:
            self.shows_wholes = former

    def shown(self, part: Any) -> Any:
        """A part of a loss, as the running code expects it. The gradient is the part's."""
        if not self.shows_wholes or self.has_asked or part.shape.rank != 0 or in_control_flow():
            return part
        return part + tf.stop_gradient(self.summed(part) - part)

    def in_own_graph(self) -> bool:
        """False in a function, cond or loop that the step opened."""
        return tf.compat.v1.get_default_graph() is self.graph

    def summed(self, value: Any) -> Any:
        """The sum over all replicas, with no gradient."""
        value = tf.stop_gradient(value)
        return value * replicas() if self.step.repeated else all_sum(value)

    def in_own_trace(self) -> bool:
        """False in a nested function, whose trace may serve other steps, with other shares."""
        graph = tf.compat.v1.get_default_graph()
        while graph is not self.graph and getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        return graph is self.graph

    def is_even(self) -> bool:
        """Whether the code that is being traced can count on shares of the same shapes."""
        return self.step.is_even and self.in_own_trace()

    def fraction(self, rows: Any) -> Any:
        """The part of the batch that this replica answers for, given its `rows` of some tensor.

        A cond or a loop may ask too, if it is in the step's own trace.
        """
        if self.is_even() or self.step.repeated:
            return tf.constant(1 / replicas())
        if self.in_own_trace() and (self.data or not self.in_own_graph()):
            return tf.math.divide_no_nan(tf.cast(self.rows, tf.float32), self.batch_rows())
        rows = tf.cast(rows, tf.float32)
        return tf.math.divide_no_nan(rows, all_sum(rows))

    def batch_rows(self) -> Any:
        """How many rows the batch has, as a float. Call this in the step's own trace."""
        if self.total_rows is None:
            with contextlib.nullcontext() if self.in_own_graph() else self.graph.as_default():
                self.total_rows = all_sum(tf.cast(self.rows, tf.float32))
        return self.total_rows


@contextlib.contextmanager
def running(share: Share | None) -> Iterator[None]:
    """Makes this the thread's `current` share."""
    former, _thread.share = getattr(_thread, "share", None), share
    try:
        yield
    finally:
        _thread.share = former


def replica_settings() -> Settings | None:
    """The strategy's settings, if this code runs for real in one of our several replicas."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1 or keras_training.in_symbolic_scope():
        return None
    return settings_of(context.strategy)


def current() -> Share | None:
    """The share of the replica that is running, if its training is to be corrected."""
    share = getattr(_thread, "share", None)
    return share if share is not None and replica_settings() is not None else None


def converted(fn: Any) -> Any:
    """`fn` as AutoGraph would have run it, had a wrapper of ours not come between."""
    return fn if tf.executing_eagerly() else autograph.converted(fn)


def replicas() -> int:
    """The number of replicas on all workers."""
    return distribute.replica_count(tf.distribute.get_strategy())


def on_several_workers() -> bool:
    """Whether some replicas run in other processes."""
    return distribute.has_several_workers(tf.distribute.get_strategy())


def replica_id() -> Any:
    """This replica's number, as a tensor."""
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)


def in_control_flow() -> bool:
    """Whether a cond or loop is being traced. Replicas may part ways there, so none can wait."""
    graph, share = tf.compat.v1.get_default_graph(), current()
    while graph.building_function and (share is None or graph is not share.graph):
        if graph.is_control_flow_graph:
            return True
        graph = graph.outer_graph
    return False


def all_sum(value: Any) -> Any:
    """The sum over replicas. Its gradient is summed over replicas too."""
    total = tf.distribute.get_replica_context().all_reduce("SUM", value)
    return tf.ensure_shape(total, value.shape)


def in_own_slot(value: Any) -> Any:
    """`value` in this replica's row of a table of zeros. The tables' sum has every replica's."""
    index = replica_id()
    return tf.pad(value[None], [[index, replicas() - 1 - index]] + [[0, 0]] * value.shape.rank)
