"""Makes metrics, and the logs that a Keras step returns, cover the whole batch."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_owners, keras_training
from shared_vars.replica_steps import all_rows, losses, shares
from shared_vars.replica_steps.shares import Share


def update_tracker(metric: Any, former: Any, values: Any, sample_weight: Any = None) -> Any:
    """Wraps `update_state` of a Mean or a Sum, which steps feed with one number for a batch."""
    share = shares.current()
    if share is None or share.step.model is None or shares.in_control_flow():
        return former(values, sample_weight)
    values = keras.ops.convert_to_tensor(values)
    if share.keras_logs_next and metric is keras_training.loss_tracker(share.step.model):
        share.keras_logs_next = False
        return _log_part(share, former, values, sample_weight)
    is_an_outputs = share.calls and isinstance(share.calls[-1].callee, keras_training.CompileLoss)
    if is_an_outputs and not tf.is_tensor(sample_weight):
        return _log_output(share, former, values, sample_weight)
    if not share.step.is_for_one_device or sample_weight is not None or values.shape.rank != 0:
        return former(values, sample_weight)
    # The number is the whole batch's, or else counts as a mean over the replica's rows.
    if share.step.repeated:
        return former(values)
    weight = share.fraction(share.rows) if share.in_own_graph() else 1 / shares.replicas()
    return former(tf.where(weight > 0, values, tf.zeros_like(values)), weight)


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
    total = share.batch_rows() if share.in_own_graph() else share.summed(tf.cast(rows, tf.float32))
    return update(scaled, total / replicas)


def _log_output(share: Share, update: Any, scaled: Any, rows: Any) -> Any:
    """Keras weighs an output's loss by a batch's static number of rows, or else by one."""
    if scaled.shape.rank != 0:
        return _log_part(share, update, scaled, rows)
    if not share.in_own_graph():
        return update(scaled, 1 / shares.replicas())
    if share.output_weight is None:
        unknown = tf.constant(0.0 if share.step.static_rows else 1.0)
        if shares.on_several_workers():  # Each worker traces for the shapes that it has seen.
            unknown = share.summed(unknown)
        weight = tf.where(unknown > 0, 1.0, share.batch_rows())
        share.output_weight = weight / shares.replicas()
    return update(scaled, share.output_weight)


def update_over_all_rows(metric: Any, former: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `update_state` of a metric whose code may span rows, or keep more than sums."""
    share, update = shares.current(), shares.converted(former)
    if share is None or share.step.repeated or shares.in_control_flow():
        return update(*args, **kwargs)

    def on_one_device(arguments: Any) -> list[Any]:
        update(*arguments[0], **arguments[1])
        return []

    arguments = args, kwargs
    if tf.executing_eagerly():
        if _is_wrapper(metric) and _needs_all_rows(share, metric, arguments):
            return _update_eagerly(metric, *args, **kwargs)
        return update(*args, **kwargs)
    try:
        if _needs_all_rows(share, metric, arguments):
            name = f"The metric {metric.name!r}"
            all_rows.call(share, name, on_one_device, arguments, changes_state=True)
            return None
    except all_rows.AsksAboutReplicas:
        pass  # It is written for replicas.
    return update(*args, **kwargs)


def _update_eagerly(metric: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
    """Every replica adds the whole batch's values, which leaves their mean as it is."""
    y_pred, y_true, weights = all_rows.gathered((y_pred, y_true, sample_weight))
    fn, options = keras_training.metric_function(metric), keras_training.function_options(metric)
    mask = keras_training.get_keras_mask(y_pred)
    values = all_rows.call_alone(lambda pair: fn(*pair, **options), (y_true, y_pred), None)
    weights = keras_training.apply_mask(weights, mask, metric.dtype, "sum")
    keras.metrics.Mean.update_state(metric, values, weights)


def _is_wrapper(metric: Any) -> bool:
    return type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state


def _needs_all_rows(share: Share, metric: Any, arguments: Any) -> bool:
    if not _is_wrapper(metric):
        return all_rows.has_rows(arguments)
    fn, options = keras_training.metric_function(metric), keras_training.function_options(metric)
    if losses.is_by_row(fn, options) or not all_rows.has_rows(arguments):
        return False

    def values(pair: Any) -> list[Any]:
        pair = keras.tree.map_structure(lambda x: keras.ops.cast(x, metric.dtype), pair)
        return [tf.convert_to_tensor(shares.converted(fn)(*pair, **options))]

    return len(arguments[0]) < 2 or not all_rows.works_row_by_row(share, values, arguments[0][:2])


def note_result(metric: Any, former: Any) -> Any:
    """Wraps `result`, to know a replica's own result when the step returns it."""
    share = shares.current()
    result = shares.converted(former)()
    if share is not None:
        for position, leaf in enumerate(tf.nest.flatten(result)):
            share.results[id(leaf)] = (leaf, metric, position)
    return result


def results_as_tensors(model: Any, former: Any) -> Any:
    """Wraps `get_metrics_result`. In an eager step, older releases of Keras return floats.

    `without_results` knows a metric's result only as the tensor that the metric returned.
    """
    logs = former()
    if shares.current() is None or not keras_owners.is_built_in(former):
        return logs
    for metric in model.metrics if any(isinstance(x, float) for x in logs.values()) else ():
        result = metric.result()
        named = result if isinstance(result, dict) else {metric.name: result}
        logs.update({name: x for name, x in named.items() if name in logs})
    return logs


def without_results(share: Share, logs: Any) -> Any:
    """A step's logs, with gaps where `with_results` will put the metrics' results."""
    leaves = tf.nest.flatten(logs)
    gaps = {i: share.results[id(x)][1:] for i, x in enumerate(leaves) if id(x) in share.results}
    share.step.gaps = gaps
    return tf.nest.pack_sequence_as(logs, [None if i in gaps else x for i, x in enumerate(leaves)])


def with_results(gaps: dict[int, Any], logs: Any) -> Any:
    """Reads the metrics across replicas. Keras would take the mean of the replicas' results."""
    leaves, results = tf.nest.flatten(logs), {}
    for index, (metric, position) in gaps.items():
        if id(metric) not in results:
            results[id(metric)] = tf.nest.flatten(shares.converted(metric.result)())
        leaves[index] = results[id(metric)][position]
    return tf.nest.pack_sequence_as(logs, leaves)
