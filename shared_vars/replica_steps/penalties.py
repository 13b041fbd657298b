"""Makes what layers pass to `add_loss` cover the whole batch.

A layer has worked its penalty out from one replica's rows. So its call is repeated for one device,
on all rows, and only what leads to the penalty is kept. The layers that it calls are not repeated:
it is given their outputs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, MutableSequence
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import func_graphs, keras_owners, keras_training
from shared_vars.replica_steps import all_rows, batches, refusals, shares
from shared_vars.replica_steps.shares import Share

_SUMS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)
_MARKED_ROWS = 1009  # No other axis is likely to have this length.


@dataclasses.dataclass
class Added:
    """The losses that one call of a layer added, and their parts once those are known."""

    call: keras_training.Call
    losses: list[Any]
    parts: list[Any] | None = None


class _PerThread(threading.local, MutableSequence[Any]):
    """A list that each thread has its own copy of."""

    def __init__(self, initial: list[Any]) -> None:
        self._items = list(initial)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._items[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def insert(self, index: int, value: Any) -> None:
        self._items.insert(index, value)


def kept_apart(layer: Any) -> Any:
    """A scope in which each replica sees only the losses that it added to `layer` itself.

    A layer has one list for them. Replicas take turns at each collective, and would overwrite it.
    """
    losses = keras_training.added_losses(layer)
    return _listing(layer, losses if isinstance(losses, _PerThread) else _PerThread(losses))


@contextlib.contextmanager
def _listing(layer: Any, losses: Any) -> Iterator[None]:
    usual = keras_training.added_losses(layer)
    keras_training.set_added_losses(layer, losses)
    try:
        yield
    finally:
        keras_training.set_added_losses(layer, usual)


@contextlib.contextmanager
def noted(share: Share, call: keras_training.Call) -> Iterator[None]:
    """Notes the losses that a layer's call adds within this scope."""
    before = len(keras_training.added_losses(call.callee))
    yield
    added = Added(call, keras_training.added_losses(call.callee)[before:])
    share.added.update(dict.fromkeys(map(id, added.losses), added))


def part_of(model: Any, former: Any, loss: Any) -> Any:
    """Wraps the method by which `compute_loss` adds one of `model.losses` to the total."""
    share = shares.current()
    return former(loss) if share is None else _part(share, loss)


def own_losses(layer: Any, former: Any) -> list[Any]:
    """Wraps the method that gives `model.losses` what one layer added."""
    losses, share = former(), shares.current()
    if share is None or not share.shows_wholes or share.has_asked:
        return losses
    return [share.shown(_part(share, x)) if x.shape.rank == 0 else x for x in losses]


def weight_losses(layer: Any, former: Any) -> list[Any]:
    """Wraps the method that gives `model.losses` the penalties on weights."""
    losses, share = former(), shares.current()
    if share is None or not share.shows_wholes or share.has_asked:
        return losses
    parts = [x / shares.replicas() for x in losses]
    return [part + tf.stop_gradient(x - part) for x, part in zip(losses, parts)]


def wholes(share: Share, model: Any) -> list[tuple[Any, list[Any]]]:
    """Each of the model's layers that has added losses, with one device's values of those."""
    lists = [(x, list(keras_training.added_losses(x))) for x in keras_training.layers_in(model)]
    return [(layer, [shares.all_sum(_part(share, x)) for x in own]) for layer, own in lists if own]


@contextlib.contextmanager
def replaced(lists: list[tuple[Any, list[Any]]]) -> Iterator[None]:
    """Within this scope, the layers seem to have added these losses."""
    with contextlib.ExitStack() as stack:
        for layer, losses in lists:
            stack.enter_context(_listing(layer, list(losses)))
        yield


def _part(share: Share, loss: Any) -> Any:
    added = share.added.get(id(loss))
    if added is None or share.step.repeated:
        # A penalty on weights, which every replica has in full.
        refusals.check_penalty_outside_calls(share, loss)
        return _total(loss) / shares.replicas()
    if added.parts is None:
        added.parts = _parts(share, added)
    return next(part for x, part in zip(added.losses, added.parts) if x is loss)


def _parts(share: Share, added: Added) -> list[Any]:
    call, layer = added.call, added.call.callee
    totals = list(map(_total, added.losses))
    if keras_owners.is_built_in(layer.call) and type(layer.activity_regularizer) in _SUMS:
        if not keras_training.averages_activity_penalties():
            return totals
        fraction = share.fraction(batches.rows_of(batches.tensors_in(call.outputs)[0]))
        return [x * tf.cast(fraction, x.dtype) for x in totals]
    arguments, state = (call.args, call.kwargs), list(share.former_state.values())
    if not any(refusals.may_come_of_rows(share, x, batches.tensors_in(arguments)) for x in totals):
        return [x / shares.replicas() for x in totals]
    reused = _inner_calls_with_rows(call, state)

    def stand_in(position: int, make_call: Any) -> Any:
        if position not in reused:
            return make_call()
        return keras.tree.map_structure(_captured, call.inner[position].outputs)

    def repeat(arguments: Any) -> list[Any]:
        return list(map(_total, keras_training.repeat(call, arguments, state, stand_in)))

    name = f"A loss that the layer {layer.name!r} adds"
    results = all_rows.call(share, name, repeat, arguments, may_ask=True)
    return [x.value / shares.replicas() for x in results]


def _inner_calls_with_rows(call: keras_training.Call, state: Any) -> set[int]:
    """The positions of the calls inside `call` whose outputs all have the rows of its input."""
    found: set[int] = set()
    arguments = call.args, call.kwargs
    if tf.executing_eagerly() or not call.inner or not all_rows.has_rows(arguments):
        return found
    rows = next(x for x in keras.tree.flatten(arguments) if all_rows.has_rows(x)).shape[0]

    def has_rows(outputs: Any, count: int | None) -> bool:
        leaves = keras.tree.flatten(outputs)
        return all(
            isinstance(x, tf.Tensor) and x.shape.rank and x.shape[0] == count for x in leaves
        )

    def note(position: int, make_call: Any) -> Any:
        outputs, real = make_call(), call.inner[position].outputs
        if has_rows(outputs, _MARKED_ROWS) and has_rows(real, rows):
            found.add(position)
        return outputs

    try:
        all_rows.trace_for_rows(
            lambda given: keras_training.repeat(call, given, state, note), arguments, _MARKED_ROWS
        )
    except all_rows.SHAPE_ERRORS as error:  # The layer takes only some numbers of rows.
        func_graphs.abandon_trace(error)
    return found


def _captured(tensor: Any) -> Any:
    """A tensor of the replica's, with its mask, as the graph for the whole batch has it."""
    whole, mask = tf.identity(tensor), keras_training.get_keras_mask(tensor)
    if mask is not None:
        keras_training.set_keras_mask(whole, tf.identity(mask))
    return whole


def _total(loss: Any) -> Any:
    loss = tf.convert_to_tensor(loss)
    loss = loss if loss.dtype.is_floating else tf.cast(loss, tf.float32)
    return loss if loss.shape.rank == 0 else tf.reduce_sum(loss)
