"""A replica's share of a batch, and the ways to combine values from all shares.

A *whole* value is one that covers the whole batch and is the same on every replica. Optimizers sum
the replicas' gradients, so each replica must differentiate a *part* of the loss. A whole value
divided by the number of replicas is such a part.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_training
from shared_vars.settings import Settings, settings_of

_thread = threading.local()


class Form(enum.Enum):
    """How the code that asks for a loss expects to get it."""

    PART = "the replicas' values, and their gradients, add up to one device's"
    WHOLE = "a whole value, which a caller will turn into another form"
    PLAIN = "one device's value with a part's gradient, for code that ignores replicas"


@dataclasses.dataclass
class Share:
    """What one replica knows while it runs a step.

    Attributes:
        step: What all replicas know, a `steps.Step`.
        data: The tensors that the step was given.
        rows: How many rows the replica has.
        total_rows: How many rows all replicas have, once that is known.
        known_rows: The same for single tensors of `data`, by their `id`.
        form: The form in which losses are handed out just now.
        graph: The graph that the step began in.
    """

    step: Any
    data: list[Any]
    rows: Any
    total_rows: Any
    known_rows: dict[int, Any]
    form: Form
    graph: Any = dataclasses.field(default_factory=tf.compat.v1.get_default_graph)
    # What the corrections remember during the step. Dicts keyed by `id` also hold the object.
    wholes: dict[int, Any] = dataclasses.field(default_factory=dict)
    penalties: dict[int, Any] = dataclasses.field(default_factory=dict)
    results: dict[int, Any] = dataclasses.field(default_factory=dict)
    moments: dict[int, Any] = dataclasses.field(default_factory=dict)
    corrected_ops: set[Any] = dataclasses.field(default_factory=set)
    output_weight: Any = None
    keras_logs_next: bool = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the thread's `current` share."""
        former, _thread.share = getattr(_thread, "share", None), self
        try:
            yield
        finally:
            _thread.share = former

    @contextlib.contextmanager
    def handing_out(self, form: Form) -> Iterator[None]:
        """Losses are handed out in `form` within this scope."""
        former, self.form = self.form, form
        try:
            yield
        finally:
            self.form = former

    def hand_out(self, whole: Any) -> Any:
        """A whole loss, in the form that the caller expects."""
        if self.form is Form.PART:
            return whole / replicas()
        if self.form is Form.PLAIN:
            whole = scale_gradient(whole, 1 / replicas())
        self.wholes[id(whole)] = whole
        return whole

    def in_own_graph(self) -> bool:
        """False in a function, cond or loop that the step opened."""
        return tf.compat.v1.get_default_graph() is self.graph

    def batch_rows(self) -> Any:
        """How many rows all replicas have. Call this in the step's own graph."""
        if self.total_rows is None:
            self.summed([])
        return self.total_rows

    def summed(self, values: Sequence[Any], feeds_rows: bool = False) -> list[Any]:
        """Each value's sum over the shares, in one collective.

        Args:
            values: Tensors whose shapes are the same on all replicas.
            feeds_rows: Whether the sums will be combined with this replica's rows again. If not,
                all replicas get the same gradient for them, and need no collective to add those.
        """
        if self.step.repeated:
            return list(values)
        count_rows = self.total_rows is None and self.in_own_graph()
        values = [*values, tf.cast(self.rows, tf.float32)] if count_rows else values
        dtype = tf.float64 if any(x.dtype == tf.float64 for x in values) else tf.float32
        joined = tf.concat([tf.reshape(tf.cast(x, dtype), [-1]) for x in values], 0)
        total = all_sum(joined) if feeds_rows else _sum_of_parts(joined)
        pieces = tf.split(total, tf.stack([tf.size(x) for x in values]), num=len(values))
        sums = [tf.cast(tf.reshape(y, tf.shape(x)), x.dtype) for x, y in zip(values, pieces)]
        if count_rows:
            self.total_rows = tf.stop_gradient(sums.pop())
        return sums

    def spread(self, whole: Any) -> Any:
        """`whole` itself, for use with this replica's rows. Its gradient is averaged."""
        return whole if self.step.repeated else all_sum(whole) / replicas()

    def gathered(self, value: Any) -> Any:
        """All shares' rows in order, padded with zeros to the longest of each other axis."""
        value = tf.convert_to_tensor(value)
        if self.step.repeated or value.shape.rank == 0:
            return value
        shape = tf.shape(value)
        shapes = tf.cast(all_sum(in_own_slot(tf.cast(shape, tf.float32))), tf.int32)
        before = tf.reduce_sum(shapes[: replica_id(), 0])
        after = tf.reduce_sum(shapes[:, 0]) - before - shape[0]
        missing = tf.unstack(tf.reduce_max(shapes, 0) - shape, value.shape.rank)
        carried = value if value.dtype.is_floating else tf.cast(value, tf.float64)
        padded = tf.pad(carried, [[before, after], *([0, x] for x in missing[1:])])
        whole = tf.cast(_sum_of_parts(padded), value.dtype)
        return tf.ensure_shape(whole, [None, *value.shape[1:]])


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


def replicas() -> int:
    """The number of replicas on all workers."""
    return tf.distribute.get_strategy().num_replicas_in_sync


def on_several_workers() -> bool:
    """Whether some replicas run in other processes."""
    return len(tf.distribute.get_strategy().extended.worker_devices) < replicas()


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


def scale_gradient(value: Any, factor: float) -> Any:
    """`value` itself, with its gradient multiplied by `factor`."""
    return _with_gradient_of(value * factor, value)


def _sum_of_parts(value: Any) -> Any:
    """Like `all_sum`, where all replicas get the same gradient for the result."""
    return _with_gradient_of(value * replicas(), all_sum(tf.stop_gradient(value)))


@tf.custom_gradient
def _with_gradient_of(source: Any, value: Any) -> Any:
    return tf.identity(value), lambda gradient: (gradient, None)
