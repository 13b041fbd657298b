"""Makes metrics, and the logs that a step returns, cover the whole batch."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import autograph, keras_training
from shared_vars.replica_steps import cautions, losses, row_flow, shares, user_code
from shared_vars.replica_steps.row_flow import Kind
from shared_vars.replica_steps.shares import Form, Share
from shared_vars.replica_steps.whole_batch import Completion


def update_tracker(metric: Any, former: Any, values: Any, sample_weight: Any = None) -> Any:
    """Wraps `update_state` of a Mean or a Sum, which steps feed with one number for a batch."""
    share = shares.current()
    if share is None or share.step.model is None or shares.in_control_flow():
        return former(values, sample_weight)
    values = keras.ops.convert_to_tensor(values)
    if share.keras_logs_next and metric is keras_training.loss_tracker(share.step.model):
        share.keras_logs_next = False
        return _log_part(share, former, values, sample_weight)
    if share.step.tracks_an_output(metric) and not tf.is_tensor(sample_weight):
        return _log_output(share, former, values, sample_weight)
    if share.step.scales_itself or not isinstance(values, tf.Tensor) or values.shape.rank != 0:
        return former(values, sample_weight)
    if id(values) not in share.wholes:
        completion = Completion(share, [values])
        if completion.doubtful and tf.inside_function():
            message = f"What the metric {metric.name!r} is given {cautions.UNCLEAR}"
            cautions.warn_once(metric, message, share.step.code)
        (values,) = completion.values()
    # Every replica adds the same number. A weight is taken for the replica's number of rows.
    if sample_weight is None and isinstance(metric, keras.metrics.Sum):
        sample_weight = 1.0 if share.step.repeated else 1 / shares.replicas()
    return former(values, sample_weight)


def _log_part(share: Share, update: Any, scaled: Any, rows: Any) -> Any:
    """Keras logs a replica's loss times the number of replicas, weighted by the replica's rows."""
    replicas = shares.replicas()
    if scaled.shape.rank != 0:  # The loss has no reduction, so Keras never divided it.
        values = scaled / replicas
        if rows is None:
            return update(values)
        size = tf.cast(tf.size(values), values.dtype)
        return update(tf.math.divide_no_nan(tf.reduce_sum(values), size), rows)
    if rows is None:
        return update(scaled)
    total = (
        share.batch_rows() if share.in_own_graph() else share.summed([tf.cast(rows, "float32")])[0]
    )
    return update(scaled, tf.cast(total, tf.float32) / replicas)


def _log_output(share: Share, update: Any, scaled: Any, rows: Any) -> Any:
    """Keras weighs an output's loss by a batch's static number of rows, or else by one."""
    if scaled.shape.rank == 0 and share.form is not Form.PART:
        scaled = scaled / shares.replicas()
    if scaled.shape.rank != 0:
        return _log_part(share, update, scaled, rows)
    if not share.in_own_graph():
        return update(scaled, 1 / shares.replicas())
    if share.output_weight is None:
        unknown = tf.constant(0.0 if share.step.static_rows else 1.0)
        if shares.on_several_workers():  # Each worker traces for the shapes that it has seen.
            (unknown,) = share.summed([unknown])
        weight = tf.where(unknown > 0, 1.0, tf.cast(share.batch_rows(), tf.float32))
        share.output_weight = weight / shares.replicas()
    return update(scaled, share.output_weight)


def update_with_function(
    metric: Any, former: Any, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `update_state` of a metric that averages a function, which may span the rows."""
    share = shares.current()
    fn, options = keras_training.metric_function(metric), keras_training.function_options(metric)
    if share is None or shares.in_control_flow() or losses.is_by_row(fn, options):
        return former(y_true, y_pred, *args, **kwargs)
    weights = args[0] if args else kwargs.get("sample_weight")
    mask = keras_training.get_keras_mask(y_pred)
    y_true, y_pred = (
        keras.tree.map_structure(keras.ops.convert_to_tensor, x) for x in (y_true, y_pred)
    )

    @autograph.unconverted
    def call(y_true: Any, y_pred: Any) -> Any:
        return autograph.converted(fn)(y_true, y_pred, **options)

    with share.handing_out(Form.WHOLE):
        if isinstance(fn, keras.Loss):
            result: Any = call(y_true, y_pred), False
        else:
            result = losses.values_over_batch(share, call, y_true, y_pred)
        if result is None:
            y_true, y_pred, weights, mask = losses.gathered(share, (y_true, y_pred, weights, mask))
            result = call(y_true, y_pred), False
    weights = keras_training.apply_mask(weights, mask, metric.dtype, "sum")
    return keras.metrics.Mean.update_state(metric, result[0], weights)


def assign_state(variable: Any, former: Any, value: Any) -> Any:
    """Wraps `assign` of a user's metric's variable, whose copies are summed when it is read.

    That suits a running total over rows. Any other value is worked out for the whole batch, and
    kept by the first replica alone.
    """
    share = shares.current()
    if share is None or not tf.is_symbolic_tensor(value) or not share.in_own_graph():
        return former(value)
    completion = Completion(share, [value])
    if not share.data or _adds_rows(completion.flow, value):
        return former(value)
    if completion.doubtful or completion.kind(value) is Kind.ROWS:
        metric = share.step.metric_of(variable)
        message = (
            f"The metric {metric.name!r} does not add to its variable {variable.name!r}, but the "
            "replicas' copies are summed, so it differs from one device's. Keep sums over rows in "
            "its variables, and combine them in `result`."
        )
        cautions.warn_once(metric, message, metric.update_state)
        return former(value)
    (whole,) = completion.values()
    kept = tf.cast(variable, whole.dtype)
    return former(tf.where(tf.equal(shares.replica_id(), 0), whole, kept))


def _adds_rows(flow: row_flow.RowFlow, value: Any) -> bool:
    """Whether `value` is a variable plus something that adds up over the replicas' rows."""
    op = value.op
    if op.type == "Cast":
        return _adds_rows(flow, op.inputs[0])
    if op.type not in ("AddV2", "Add", "Sub"):
        return False
    terms = [x for x in op.inputs if flow.kind(x) is not Kind.SHARED]
    if len(terms) != 1:
        return False
    term = terms[0]
    while term.op.type in ("Cast", "Identity"):
        term = term.op.inputs[0]
    is_total = term.op.type == "Sum" and flow.reduces_rows(term.op)
    return is_total or flow.kind(term) is Kind.ROWS


def note_result(metric: Any, former: Any) -> Any:
    """Wraps `result`, to know a replica's own result when the step returns it."""
    share = shares.current()
    result = (
        former()
        if share is None or not user_code.is_users(former)
        else autograph.converted(former)()
    )
    if share is not None:
        for position, leaf in enumerate(tf.nest.flatten(result)):
            share.results[id(leaf)] = (leaf, metric, position)
    return result


def keep_results(model: Any, former: Any) -> Any:
    """Wraps `get_metrics_result`. In an eager step, older releases of Keras return floats.

    `set_aside` knows a metric's result only as the tensor that the metric returned.
    """
    logs = former()
    if shares.current() is None or user_code.is_users(former):
        return logs
    for metric in model.metrics if any(isinstance(x, float) for x in logs.values()) else ():
        result = metric.result()
        named = result if isinstance(result, dict) else {metric.name: result}
        logs.update({name: x for name, x in named.items() if name in logs})
    return logs


def set_aside(share: Share, logs: Any) -> Any:
    """Completes a step's numbers, and leaves gaps where `fill_in` will put the metrics' results."""
    leaves = tf.nest.flatten(logs)
    share.step.gaps = {
        i: share.results[id(x)][1:] for i, x in enumerate(leaves) if id(x) in share.results
    }
    numbers = [
        i
        for i, x in enumerate(leaves)
        if i not in share.step.gaps
        and isinstance(x, tf.Tensor)
        and x.shape.rank == 0
        and x.dtype.is_floating
    ]
    if numbers and not share.step.scales_itself:
        for i, whole in zip(numbers, Completion(share, [leaves[i] for i in numbers]).values()):
            leaves[i] = whole
    return tf.nest.pack_sequence_as(
        logs, [None if i in share.step.gaps else x for i, x in enumerate(leaves)]
    )


def fill_in(gaps: dict[int, Any], logs: Any) -> Any:
    """Reads the metrics across replicas. Keras would take the mean of the replicas' results."""
    leaves, results = tf.nest.flatten(logs), {}
    for index, (metric, position) in gaps.items():
        if id(metric) not in results:
            results[id(metric)] = tf.nest.flatten(autograph.converted(metric.result)())
        leaves[index] = results[id(metric)][position]
    return tf.nest.pack_sequence_as(logs, leaves)
