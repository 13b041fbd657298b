"""Makes a Keras Loss object reduce over the whole batch.

Keras divides a replica's sum by the replica's own count, and then by the number of replicas. That
is right only when all shares count alike.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import autograph, keras_owners, keras_training
from shared_vars.replica_steps import cautions, shares, user_code
from shared_vars.replica_steps.row_flow import Kind
from shared_vars.replica_steps.shares import Form, Share
from shared_vars.replica_steps.whole_batch import Completion

_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")
_ACROSS_ROWS = ("dice", "tversky", "circle")
_lock = threading.Lock()
_users: dict[int, int] = {}


@contextlib.contextmanager
def corrected(loss: Any) -> Iterator[None]:
    """Within this scope, calls of `loss` in a replica cover the whole batch.

    Python looks `__call__` up on the class, so no wrapper on the object can take it over. Keras
    saves the class's name, so the object has a subclass only for the time being.
    """
    with _lock:
        if id(loss) not in _users:
            loss.__class__ = _subclass(loss.__class__)
        _users[id(loss)] = _users.get(id(loss), 0) + 1
    try:
        yield
    finally:
        with _lock:
            _users[id(loss)] -= 1
            if not _users[id(loss)]:
                del _users[id(loss)]
                loss.__class__ = type(loss).shared_vars_original


class _OverWholeBatch(keras.Loss):
    """Takes the place of Keras's `Loss.__call__`, below the loss's own classes."""

    @autograph.unconverted
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        share = shares.current()
        if share is None or (share.step.scales_itself and not share.step.is_compiled(self)):
            return super().__call__(y_true, y_pred, sample_weight)
        if shares.in_control_flow():
            message = (
                f"The loss {self.name!r} is called in a cond or a loop, where replicas cannot wait "
                "for each other, so uneven shares are weighted wrongly. Call it outside, or use "
                "batches that the replicas divide."
            )
            cautions.warn_once(self, message, self.call)
            return super().__call__(y_true, y_pred, sample_weight)
        # What a layer computes goes to `add_loss`, and is handed out from there.
        in_layer = any(isinstance(x, keras.Layer) for x in keras_owners.building())
        if in_layer and share.step.model is None:
            return super().__call__(y_true, y_pred, sample_weight)
        with share.handing_out(Form.WHOLE if in_layer else share.form):
            return _loss(share, self, y_true, y_pred, sample_weight)


@functools.cache
def _subclass(base: type) -> type:
    members: dict[str, Any] = {"__module__": base.__module__, "shared_vars_original": base}
    if base.__call__ is not keras.Loss.__call__:

        @autograph.unconverted
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            own_call = functools.partial(base.__call__, self)
            return from_users_code(
                self, f"The loss {self.name!r}", base.__call__, own_call, args, kwargs
            )

        members["__call__"] = call
    return type(base)(base.__name__, (base, _OverWholeBatch), members)


def from_users_code(subject: Any, name: str, code: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """Calls `fn`, which computes a loss as for one device, and makes it cover the whole batch."""
    share = shares.current()
    if share is None or shares.in_control_flow():
        return fn(*args, **kwargs)
    if share.step.scales_itself or share.step.model is None:
        with share.handing_out(Form.PART):
            return fn(*args, **kwargs)
    with share.handing_out(Form.WHOLE):
        loss = autograph.converted(fn)(*args, **kwargs)
    if not isinstance(loss, tf.Tensor) or loss.shape.rank != 0:
        return loss
    completion = Completion(share, [loss])
    if completion.doubtful:
        cautions.warn_once(subject, f"{name} {cautions.UNCLEAR}", code)
    return share.hand_out(completion.values()[0])


def values_over_batch(share: Share, fn: Any, y_true: Any, y_pred: Any) -> tuple[Any, bool] | None:
    """`fn(y_true, y_pred)` with its reductions completed, and whether the result still has rows.

    Returns None if only the whole batch in one place can give the right values.
    """
    if tf.executing_eagerly():
        return None  # There is no graph to follow.
    values = autograph.converted(fn)(y_true, y_pred)
    if not isinstance(values, tf.Tensor):
        return values, True
    completion = Completion(share, [values], tf.nest.flatten([y_true, y_pred]))
    if completion.doubtful:
        return None
    whole = completion.values()[0]
    keras_training.set_keras_mask(whole, keras_training.get_keras_mask(values))
    return whole, completion.kind(values) is Kind.ROWS


def gathered(share: Share, structure: Any) -> Any:
    """All shares' rows of each tensor, with their masks."""

    def gather(value: Any) -> Any:
        if value is None:
            return None
        whole, mask = share.gathered(value), keras_training.get_keras_mask(value)
        if mask is not None:
            keras_training.set_keras_mask(whole, share.gathered(mask))
        return whole

    return tf.nest.map_structure(gather, structure)


def is_by_row(fn: Any, options: dict[str, Any]) -> bool:
    """Whether `fn` is one of Keras's own functions that give each row a value of its own."""
    name = getattr(fn, "__name__", None)
    if name is None or user_code.is_users(fn):
        return False
    return name not in _ACROSS_ROWS and options.get("axis") != 0


def _loss(share: Share, loss: Any, y_true: Any, y_pred: Any, weights: Any) -> Any:
    known_rows = share.known_rows.get(id(y_true)) if share.in_own_graph() else None
    mask = keras_training.get_keras_mask(y_pred)
    convert = functools.partial(keras.ops.convert_to_tensor, dtype=loss.dtype)
    y_true, y_pred = (keras.tree.map_structure(convert, x) for x in (y_true, y_pred))
    options = keras_training.function_options(loss)
    if not user_code.is_users(loss.call) and is_by_row(getattr(loss, "fn", None), options):
        result: Any = loss.call(y_true, y_pred), True
    else:
        result, known_rows = values_over_batch(share, loss.call, y_true, y_pred), None
    if result is None:
        y_true, y_pred, weights, mask = gathered(share, (y_true, y_pred, weights, mask))
        values, has_rows = autograph.converted(loss.call)(y_true, y_pred), False
    else:
        values, has_rows = result
        by_row = mask is not None or (weights is not None and convert(weights).shape.rank != 0)
        if by_row and not has_rows:  # A whole value meets this replica's own weights.
            values, has_rows = share.spread(values), True
    own_mask = keras_training.get_keras_mask(values)
    if own_mask is not None:
        mask = own_mask if mask is None else mask & own_mask
    weighted = keras_training.reduce_weighted_values(values, weights, mask, "none", loss.dtype)
    if loss.reduction in (None, "none") and weighted.shape.rank != 0:
        return weighted if has_rows else share.hand_out(weighted)
    total = keras.ops.sum(weighted)
    count = _count(loss, weighted, weights, mask) if loss.reduction in _MEANS else None
    if has_rows and share.form is Form.PART and not share.step.repeated:
        if count is None:
            return total
        by_size = mask is None and (weights is None or loss.reduction != "mean_with_sample_weight")
        if known_rows is not None and by_size and weighted.shape[1:].is_fully_defined():
            count = tf.cast(known_rows * weighted.shape[1:].num_elements(), count.dtype)
        else:
            (count,) = share.summed([count])
    else:
        if has_rows:
            total, *counts = share.summed([total] if count is None else [total, count])
            count = counts[0] if counts else None
        return share.hand_out(total if count is None else _divide(total, count))
    return _divide(total, count)


def _count(loss: Any, weighted: Any, weights: Any, mask: Any) -> Any:
    """What Keras would divide the sum of `weighted` by on one device."""
    dtype = tf.float64 if weighted.dtype == tf.float64 else tf.float32
    size = tf.cast(tf.size(weighted), dtype)
    if weighted.shape.rank == 0:
        return size
    if loss.reduction == "mean_with_sample_weight":
        weights = keras_training.apply_mask(weights, mask, loss.dtype, loss.reduction)
        return size if weights is None else tf.reduce_sum(tf.cast(weights, dtype))
    if mask is None:
        return size
    repeats = tf.math.divide_no_nan(size, tf.cast(tf.size(mask), dtype))
    return tf.reduce_sum(tf.cast(mask, dtype)) * repeats


def _divide(total: Any, count: Any) -> Any:
    return tf.cast(tf.math.divide_no_nan(tf.cast(total, count.dtype), count), total.dtype)
