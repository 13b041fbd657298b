"""For `step_written_for="replicas"`: each replica runs a Keras 3 step on its own rows.

Two things differ from TensorFlow's strategy. A whole batch is dealt out, where every replica would
get all of it. And a metric's logged result covers all rows, where it would be the mean of the
replicas' results. Importing this imports Keras.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from shared_vars import partition
from shared_vars._tf import autograph, distribute, func_graphs, keras_layers, keras_owners
from shared_vars._tf.classes import unwrap_method, wrap_method
from shared_vars.keras_steps import building, results

# By its id, each tensor that a metric's `result` returned, with the metric and its position there.
_Seen = dict[int, tuple[Any, Any, int]]


def run(
    strategy: Any, model: Any, name: str, fn: Any, data: Any, each_replica: Callable[..., Any]
) -> Any:
    """What `strategy.run(fn, (data,))` returns, where `fn` is the model's step of this name."""
    if name == "train_step":
        building.build_optimizer_ahead(model, is_for_replicas=True)
    is_whole = not any(
        isinstance(x, tf.distribute.DistributedValues) for x in tf.nest.flatten(data)
    )
    data = partition.into_shares(strategy, data) if is_whole else data
    fn = func_graphs.without_autograph(fn)
    fn = fn.python_function if isinstance(fn, tf.__internal__.function.Function) else fn
    if name != "predict_step":
        return _with_metrics_of_all_rows(strategy, model, name, fn, data, each_replica)
    outputs = each_replica(fn, (data,), {})
    if is_whole and distribute.has_several_workers(strategy):  # Keras would join in another order.
        return results.of_run(strategy, strategy.gather(outputs, axis=0), name)
    return outputs


def _with_metrics_of_all_rows(
    strategy: Any, model: Any, name: str, fn: Any, data: Any, each_replica: Callable[..., Any]
) -> Any:
    seen: _Seen = {}
    gaps: dict[int, tuple[Any, int]] = {}  # By position in the logs.
    note = functools.partial(_noted_result, seen)

    @autograph.unconverted
    def replica(data: Any) -> Any:
        logs = autograph.converted_if_traced(fn)(data)
        leaves = tf.nest.flatten(logs)
        gaps.update({at: seen[id(x)][1:] for at, x in enumerate(leaves) if id(x) in seen})
        return tf.nest.pack_sequence_as(logs, [None if id(x) in seen else x for x in leaves])

    with contextlib.ExitStack() as stack:
        wrappers: list[tuple[Any, str, Any]] = [(x, "result", note) for x in _metrics_of(model)]
        means = [x for x in _metrics_of(model) if type(x) is keras.metrics.Mean]
        wrappers += [(x, "update_state", _unless_empty) for x in means]
        for owner, method, wrapper in [*wrappers, (model, "get_metrics_result", _as_tensors)]:
            wrap_method(owner, method, wrapper)
            stack.callback(unwrap_method, owner, method, wrapper)
        logs = each_replica(replica, (data,), {})

    @functools.cache
    def result_of(metric: Any) -> list[Any]:
        whole = autograph.converted_if_traced(metric.result)()
        return tf.nest.flatten(results.of_run(strategy, whole, name))

    leaves = tf.nest.flatten(logs)
    for at, (metric, position) in gaps.items():
        leaves[at] = result_of(metric)[position]
    return tf.nest.pack_sequence_as(logs, leaves)


def _metrics_of(model: Any) -> list[Any]:
    found, unseen = [], list(model.metrics)
    while unseen:
        found.append(unseen.pop())
        unseen += keras_layers.inner_metrics(found[-1])
    return found


def _noted_result(seen: _Seen, metric: keras.Metric, former: Any) -> Any:
    result = autograph.converted_if_traced(former)()
    seen.update({id(x): (x, metric, at) for at, x in enumerate(tf.nest.flatten(result))})
    return result


def _unless_empty(mean: Any, former: Any, values: Any, sample_weight: Any = None) -> None:
    """Keras's loss for a share with no rows can be an empty tensor, whose mean would be NaN."""
    if not (tf.is_tensor(values) and values.shape.num_elements() == 0):
        former(values, sample_weight)


def _as_tensors(model: Any, former: Any) -> Any:
    """Wraps `get_metrics_result`. In an eager step, older releases of Keras return floats."""
    logs = autograph.converted_if_traced(former)()
    if keras_owners.is_built_in(former) and any(isinstance(x, float) for x in logs.values()):
        for metric in model.metrics:
            result = metric.result()
            named = result if isinstance(result, dict) else {metric.name: result}
            logs.update({name: x for name, x in named.items() if name in logs})
    return logs
