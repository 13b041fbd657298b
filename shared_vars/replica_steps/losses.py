"""Makes a Keras Loss object, and a model's `compute_loss`, give a part of the whole batch's loss.

Keras divides a replica's sum by the replica's own count, and then by the number of replicas. That
is right only when all shares count alike. So the values that Keras is about to reduce are scaled.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_owners, keras_training
from shared_vars.replica_steps import all_rows, penalties, shares
from shared_vars.replica_steps.shares import Share

_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")
_ACROSS_ROWS = ("dice", "tversky", "circle")


def compute_loss(model: Any, former: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `compute_loss`."""
    share = shares.current()
    if share is None:
        return shares.converted(former)(*args, **kwargs)
    with share.showing_parts():
        if share.step.is_for_one_device and _has_own_reduction(model, former):
            part = _part_of_own_loss(share, model, former, args, kwargs)
        else:
            part = shares.converted(former)(*args, **kwargs)
    return share.shown(part) if tf.is_tensor(part) else part


def compute_loss_for_keras(model: Any, former: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the method that Keras's own steps call. They expect a part, and log it next."""
    share = shares.current()
    if share is None:
        return former(*args, **kwargs)
    with share.showing_parts():
        loss = former(*args, **kwargs)
    share.keras_logs_next = True
    return loss


def _has_own_reduction(model: Any, compute: Any) -> bool:
    given = [x for x in keras_training.losses_given(model) if isinstance(x, keras.Loss)]
    return not all(map(keras_owners.is_built_in, [compute, *(type(x).__call__ for x in given)]))


def _part_of_own_loss(share: Share, model: Any, compute: Any, args: Any, kwargs: Any) -> Any:
    """For a `compute_loss` that is written for one device, plain means included."""
    added = penalties.wholes(share, model)

    def on_one_device(arguments: Any) -> list[Any]:
        with penalties.replaced(added):
            return [shares.converted(compute)(*arguments[0], **arguments[1])]

    name = f"The loss of the model {model.name!r}"
    try:
        (loss,) = all_rows.call(share, name, on_one_device, (args, kwargs), changes_state=True)
    except all_rows.AsksAboutReplicas:
        return shares.converted(compute)(*args, **kwargs)
    return loss.value if loss.has_rows else loss.value / shares.replicas()


def is_by_row(fn: Any, options: dict[str, Any]) -> bool:
    """Whether `fn` is one of Keras's own functions that give each row a value of its own."""
    name = getattr(fn, "__name__", None)
    if name is None or not keras_owners.is_built_in(fn):
        return False
    return name not in _ACROSS_ROWS and options.get("axis") != 0


def weighted_values(loss: Any, former: Any, y_true: Any, y_pred: Any) -> Any:
    """Wraps `Loss.call`, whose values Keras goes on to weigh, mask and reduce."""
    share, own_call = shares.current(), shares.converted(former)
    if share is None or not _is_corrected(share, loss):
        return own_call(y_true, y_pred)
    given_true, given_pred, weights = share.calls[-1].args
    try:
        values, has_rows = _values(share, loss, own_call, y_true, y_pred)
    except all_rows.AsksAboutReplicas:
        return own_call(y_true, y_pred)
    own_mask, mask = map(keras_training.get_keras_mask, (values, given_pred))
    if own_mask is not None:
        mask = own_mask if mask is None else mask & own_mask

    def reduced(tensor: Any, reduction: Any = loss.reduction) -> Any:
        return keras_training.reduce_weighted_values(tensor, weights, mask, reduction, loss.dtype)

    values = keras.ops.convert_to_tensor(values, loss.dtype)
    weighted = reduced(values, "none")
    has_rows |= weighted.shape.rank != values.shape.rank  # A whole value has met rows of weights.
    if loss.reduction in (None, "none") and has_rows:
        return _with_mask(values, own_mask)
    if weighted.shape.rank == 0 or loss.reduction not in _MEANS:  # Keras divides by nothing.
        if share.step.repeated or not has_rows:
            values = _part_of_whole(share, values)
    elif has_rows and not share.step.repeated:
        fraction = _fraction(share, loss, given_true, weighted, weights, mask)
        values = values if fraction is None else values * tf.cast(fraction, values.dtype)
    if weighted.shape == [0]:  # Keras would not reduce this.
        values = tf.reshape(tf.broadcast_to(values, [0]), [0, 1])
    if share.shows_wholes and loss.reduction not in (None, "none"):
        part, unit = reduced(values), reduced(tf.ones_like(values))
        values += tf.stop_gradient(tf.math.divide_no_nan(share.shown(part) - part, unit))
    return _with_mask(values, own_mask)


def _is_corrected(share: Share, loss: Any) -> bool:
    callees = [x.callee for x in share.calls]
    # What a layer computes goes to `add_loss`, and is corrected from there.
    if not callees or callees[-1] is not loss or any(isinstance(x, keras.Layer) for x in callees):
        return False
    return _is_compiled(share) or not (share.step.scales_itself or share.has_asked)


def _is_compiled(share: Share) -> bool:
    return any(isinstance(x.callee, keras_training.CompileLoss) for x in share.calls)


def _values(share: Share, loss: Any, call: Any, y_true: Any, y_pred: Any) -> tuple[Any, bool]:
    """The values that one device gets, and whether they are only this replica's rows of those."""

    def with_mask(arguments: Any) -> list[Any]:
        values = call(arguments[1], arguments[0])
        mask = keras_training.get_keras_mask(values)
        return [tf.convert_to_tensor(values), *([] if mask is None else [mask])]

    arguments, options = (y_pred, y_true), keras_training.function_options(loss)
    is_known = keras_owners.is_built_in(loss.call) and is_by_row(getattr(loss, "fn", None), options)
    if (
        is_known
        or share.step.repeated
        or not all_rows.has_rows(arguments)
        or all_rows.works_row_by_row(share, with_mask, arguments)
    ):
        values = call(y_true, y_pred)
        return values, bool(len(getattr(values, "shape", ())))
    result, *masks = all_rows.call(share, f"The loss {loss.name!r}", with_mask, arguments)
    return _with_mask(result.value, masks[0].value if masks else None), result.has_rows


def _with_mask(values: Any, mask: Any) -> Any:
    if mask is not None:
        keras_training.set_keras_mask(values, mask)
    return values


def _part_of_whole(share: Share, whole: Any) -> Any:
    factor = tf.constant(1 / shares.replicas(), whole.dtype)
    part = whole * factor
    if share.step.model is None and not _is_compiled(share):
        share.divided.append((part, factor))
    return part


def _fraction(share: Share, loss: Any, y_true: Any, weighted: Any, weights: Any, mask: Any) -> Any:
    """What a replica's mean counts for, beside the others'. It is None if all count alike."""
    by_size = mask is None and (weights is None or loss.reduction != "mean_with_sample_weight")
    by_rows = by_size and weighted.shape[1:].is_fully_defined()
    if by_rows and share.is_even() and weighted.shape[0] is not None:
        return None
    if shares.in_control_flow():
        if not (by_size and share.in_own_trace()):
            raise ValueError(
                f"The loss {loss.name!r} must count all replicas' rows, masks or weights, but is "
                "called in a cond or a loop, where replicas cannot wait for each other. Call it "
                "outside, or write the step for one device and run it with `strategy.partition`."
            )
        return share.fraction(share.rows) * shares.replicas()
    count = _count(loss, weighted, weights, mask)
    rows = share.known_rows.get(id(y_true)) if by_rows and share.in_own_graph() else None
    if rows is None:
        total = share.summed(count)
    else:
        total = tf.cast(rows * weighted.shape[1:].num_elements(), count.dtype)
    return tf.math.divide_no_nan(count * shares.replicas(), total)


def _count(loss: Any, weighted: Any, weights: Any, mask: Any) -> Any:
    """What Keras divides the sum of `weighted` by."""
    dtype = tf.float64 if weighted.dtype == tf.float64 else tf.float32
    size = tf.cast(tf.size(weighted), dtype)
    if loss.reduction == "mean_with_sample_weight":
        weights = keras_training.apply_mask(weights, mask, loss.dtype, loss.reduction)
        return size if weights is None else tf.reduce_sum(tf.cast(weights, dtype))
    if mask is None:
        return size
    repeats = tf.math.divide_no_nan(size, tf.cast(tf.size(mask), dtype))
    return tf.reduce_sum(tf.cast(mask, dtype)) * repeats
