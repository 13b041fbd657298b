"""Calls code that is written for one device on all replicas' rows, from inside a replica.

A traced step has the code partitioned. An eager step has no graph, so it gathers the rows.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import autograph, distribute, func_graphs, graph_ops, keras_training
from shared_vars.partition import in_replica
from shared_vars.replica_steps import refusals, shares
from shared_vars.replica_steps.shares import Share
from shared_vars.variables import one_device

SHAPE_ERRORS = (TypeError, ValueError, tf.errors.InvalidArgumentError)


class AsksAboutReplicas(BaseException):
    """Ends a call. It is no Exception, so that neither Keras nor the user's code rewords it."""


@dataclasses.dataclass
class Result:
    """A tensor that the code returned. If it has rows, it holds the replica's own."""

    value: Any
    has_rows: bool


class _Arguments:
    """A structure, and the dense tensors in it that have the batch's rows, masks included."""

    def __init__(self, structure: Any) -> None:
        self._structure, self._leaves = structure, keras.tree.flatten(structure)
        dense = [x for x in self._leaves if isinstance(x, tf.Tensor) and x.shape.rank]
        self.shares: list[Any] = []
        self._places: dict[int, tuple[int, int | None]] = {}
        for leaf in dense:
            first, own = dense[0].shape[0], leaf.shape[0]
            if own in (None, first) or (first is None and own == _static_rows()):
                mask, at = keras_training.get_keras_mask(leaf), len(self.shares)
                self._places[id(leaf)] = at, None if mask is None else at + 1
                self.shares += [leaf] if mask is None else [leaf, tf.convert_to_tensor(mask)]

    def filled(self, tensors: Any) -> Any:
        """The structure, with `tensors` in place of `shares`."""
        leaves = []
        for leaf in self._leaves:
            at, mask = self._places.get(id(leaf), (None, None))
            leaves.append(leaf if at is None else tensors[at])
            if mask is not None:
                keras_training.set_keras_mask(leaves[-1], tensors[mask])
        return keras.tree.pack_sequence_as(self._structure, leaves)


def _static_rows() -> int | None:
    rows = getattr(shares.current(), "rows", None)
    return rows if isinstance(rows, int) else None


def has_rows(structure: Any) -> bool:
    """Whether there are rows in a structure of arguments that the replicas can combine."""
    return bool(_Arguments(structure).shares)


def works_row_by_row(share: Share, fn: Callable[[Any], list[Any]], structure: Any) -> bool:
    """Whether a replica may call `fn` on its own rows. Finding out takes no exchange.

    Raises:
        AsksAboutReplicas: `fn` is written for replicas.
    """
    if tf.executing_eagerly():
        return False
    arguments = _Arguments(structure)
    try:
        is_by_row = _traced(share, fn, arguments, False, _end_call).works_row_by_row()
        if is_by_row or not share.is_even():
            return is_by_row
    except SHAPE_ERRORS as error:
        func_graphs.abandon_trace(error)
    try:  # A function that is written for a share's fixed number of rows fails on all of them.
        _traced(share, fn, arguments, share.is_even(), _end_call)
    except SHAPE_ERRORS as error:
        func_graphs.abandon_trace(error)
        graph = func_graphs.trace("share", lambda: fn(structure))
        if all(x.shape.rank and x.shape[0] == arguments.shares[0].shape[0] for x in graph.outputs):
            return True
    return False


def call(
    share: Share,
    name: str,
    fn: Callable[[Any], list[Any]],
    structure: Any,
    *,
    may_ask: bool = False,
    changes_state: bool = False,
) -> list[Result]:
    """What `fn(structure)` returns on one device, where `structure` has the whole batch's rows.

    Args:
        share: The replica's share.
        name: What an error calls `fn`.
        fn: The code.
        structure: Its arguments on this replica.
        may_ask: Whether `fn` may ask about the replicas. It is then told that there is one.
        changes_state: Whether what `fn` does to variables is to happen.

    Raises:
        AsksAboutReplicas: `fn` has asked, and may not.
    """
    arguments, on_question = _Arguments(structure), None if may_ask else _end_call
    if share.step.repeated or not arguments.shares:
        return [Result(x, False) for x in call_alone(fn, structure, on_question)]
    if shares.in_control_flow():
        raise ValueError(
            f"{name} needs all replicas' rows, but is computed in a cond or a loop, where replicas "
            "cannot wait for each other. Compute it outside, or write the step for one device and "
            "run it with `strategy.partition`."
        )
    if tf.executing_eagerly():
        return _call_eagerly(fn, arguments, on_question)
    try:
        traced = _traced(share, fn, arguments, share.is_even(), on_question)
    except SHAPE_ERRORS as error:
        raise ValueError(
            f"{name} must cover all replicas' rows, and fails on them. Let it take any number of "
            f"rows, with `tf.shape`. The error was: {error}"
        ) from error
    return list(map(Result, traced.results(changes_state), traced.has_rows))


def gathered(structure: Any) -> Any:
    """In an eager step, the structure with all replicas' rows."""
    arguments = _Arguments(structure)
    return arguments.filled(_gather(arguments.shares)[0])


def _traced(share: Share, fn: Any, arguments: _Arguments, is_even: bool, on_question: Any) -> Any:
    """`fn` for the whole batch. Rows that it finds in a closure or an attribute are shares too."""
    count, rows = len(arguments.shares), arguments.shares[0].shape[0]
    outer: dict[int, Any] = {}

    @autograph.unconverted
    def flat(*tensors: Any) -> list[Any]:
        inner = dict(zip(outer, tensors[count:]))

        def substitute(x: Any) -> Any:
            is_like = x.shape.rank and x.shape[0] == rows and x.dtype != tf.resource
            if (
                id(x) not in inner
                and is_like
                and refusals.may_come_of_rows(share, x, arguments.shares)
            ):
                outer[id(x)] = x  # This trace will be dropped for one that is given it.
                with graph.as_default():
                    shape = [tensors[0].shape[0], *x.shape[1:]]
                    inner[id(x)] = tf.compat.v1.placeholder(x.dtype, shape)
            return inner.get(id(x))

        graph = tf.compat.v1.get_default_graph()
        graph_ops.substitute_captures(substitute)
        return fn(arguments.filled(tensors))

    try:
        traced = in_replica.OverAllRows(flat, arguments.shares, is_even, on_question)
    except AsksAboutReplicas as question:
        func_graphs.abandon_trace(question)
        raise
    if not outer:
        return traced
    return in_replica.OverAllRows(flat, [*arguments.shares, *outer.values()], is_even)


def trace_for_rows(fn: Callable[[Any], Any], structure: Any, rows: int) -> None:
    """Traces `fn` for one device and so many rows, in a graph that never runs."""
    arguments = _Arguments(structure)
    specs = [tf.TensorSpec([rows, *x.shape[1:]], x.dtype) for x in arguments.shares]
    mode = one_device.OneDevice(tf.distribute.get_strategy(), None)
    mode.trace("trial", lambda *tensors: fn(arguments.filled(tensors)), specs)


def _end_call(question: str) -> None:
    raise AsksAboutReplicas


def call_alone(fn: Any, structure: Any, on_question: Any) -> list[Any]:
    """`fn(structure)` as on one device, for a replica that has all rows."""
    strategy, index = tf.distribute.get_strategy(), distribute.index_of_own_parts()
    with one_device.OneDeviceInReplica(strategy, on_question, index).scope():
        return fn(structure)


def _call_eagerly(fn: Any, arguments: _Arguments, on_question: Any) -> list[Result]:
    wholes, start = _gather(arguments.shares)
    values = call_alone(fn, arguments.filled(wholes), on_question)
    own, whole = arguments.shares[0].shape, wholes[0].shape
    results = []
    for value in values:
        has_rows = in_replica.runs_over_rows(value.shape, whole[0])
        if has_rows:
            each = value.shape[0] // whole[0]
            ends = [
                n if size == padded else size for size, n, padded in zip(value.shape, own, whole)
            ]
            value = value[(slice(start * each, (start + own[0]) * each), *map(slice, ends[1:]))]
        results.append(Result(value, has_rows))
    return results


def _gather(tensors: list[Any]) -> tuple[list[Any], int]:
    """All shares' rows, padded with zeros to the longest, and where this replica's rows begin."""
    context = tf.distribute.get_replica_context()
    own = tf.constant([[size for x in tensors for size in x.shape]], tf.int64)
    shapes = context.all_gather(own, 0).numpy()
    start, longest = int(shapes[: int(shares.replica_id()), 0].sum()), iter(shapes.max(0))
    wholes = []
    for tensor in tensors:
        paddings = [[0, next(longest) - size] for size in tensor.shape]
        paddings[0] = [start, shapes[:, 0].sum() - start - tensor.shape[0]]
        if tensor.dtype == tf.string:
            wholes.append(
                context.all_gather(tf.pad(tensor, [[0, 0], *paddings[1:]], constant_values=""), 0)
            )
            continue
        carried = tensor if tensor.dtype.is_floating else tf.cast(tensor, tf.float64)
        wholes.append(tf.cast(shares.all_sum(tf.pad(carried, paddings)), tensor.dtype))
    return wholes, start
