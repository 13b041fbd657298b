"""Makes what layers pass to `add_loss` cover the whole batch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, MutableSequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_training
from shared_vars.replica_steps import cautions, shares, user_code
from shared_vars.replica_steps.shares import Form, Share
from shared_vars.replica_steps.whole_batch import Completion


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


@contextlib.contextmanager
def kept_apart(layers: list[Any]) -> Iterator[None]:
    """Within this scope, each replica sees only the losses that it added to `layers` itself.

    A layer has one list for them. Replicas take turns at each collective, and would overwrite it.
    """
    lists = [(layer, keras_training.added_losses(layer)) for layer in layers]
    lists = [(layer, losses) for layer, losses in lists if not isinstance(losses, _PerThread)]
    for layer, losses in lists:
        keras_training.set_added_losses(layer, _PerThread(losses))
    try:
        yield
    finally:
        for layer, losses in lists:
            keras_training.set_added_losses(layer, losses)


def aggregate(model: Any, former: Any, loss: Any) -> Any:
    """Wraps the method by which `compute_loss` adds one of `model.losses` to the total."""
    share = shares.current()
    if share is None or shares.in_control_flow():
        return former(loss)
    if id(loss) not in share.penalties:
        _complete(share, keras_training.layers_in(model), loss)
    # What no layer added is a penalty on weights, which every replica has in full.
    _, whole = share.penalties.get(id(loss)) or (loss, _total(loss))
    return share.hand_out(whole)


def own_losses(layer: Any, former: Any) -> list[Any]:
    """Wraps the method that gives `model.losses` what one layer added."""
    losses, share = former(), shares.current()
    if not losses or share is None or share.form is not Form.PLAIN or shares.in_control_flow():
        return losses
    _complete(share, share.step.layers, losses[0])
    return [share.hand_out(share.penalties[id(x)][1]) if x.shape.rank == 0 else x for x in losses]


def weight_losses(layer: Any, former: Any) -> list[Any]:
    """Wraps the method that gives `model.losses` the penalties on weights."""
    losses, share = former(), shares.current()
    if share is None or share.form is not Form.PLAIN:
        return losses
    return [share.hand_out(tf.convert_to_tensor(x)) for x in losses]


def _complete(share: Share, layers: list[Any], asked: Any) -> None:
    """If `asked` is a loss that one of `layers` added, completes all of those together."""
    added = [(layer, x) for layer in layers for x in keras_training.added_losses(layer)]
    added = [(layer, x) for layer, x in added if id(x) not in share.penalties]
    if not any(x is asked for _, x in added):
        return
    totals = [_total(x) for _, x in added]
    if not tf.inside_function() and not keras_training.averages_activity_penalties():
        # Without a graph to follow, each value is taken for a mean over the replica's rows.
        rows = (tf.cast(x, tf.float64) for x in (share.batch_rows(), share.rows))
        factor = tf.math.divide_no_nan(*rows)
        totals = [
            x * tf.cast(factor, x.dtype) if _adds_only_activity(layer) else x
            for (layer, _), x in zip(added, totals)
        ]
    completion = Completion(share, totals)
    for position in completion.doubtful:
        layer, _ = added[position]
        if tf.inside_function() or not _adds_only_activity(layer):
            message = f"A loss that the layer {layer.name!r} adds {cautions.UNCLEAR}"
            cautions.warn_once(layer, message, layer.call)
    share.penalties.update({id(x): (x, y) for (_, x), y in zip(added, completion.values())})


def _adds_only_activity(layer: Any) -> bool:
    return layer.activity_regularizer is not None and not user_code.is_users(layer.call)


def _total(loss: Any) -> Any:
    loss = tf.convert_to_tensor(loss)
    loss = loss if loss.dtype.is_floating else tf.cast(loss, tf.float32)
    return loss if loss.shape.rank == 0 else tf.reduce_sum(loss)
