"""All the methods of Keras objects that are wrapped for code that runs on each replica.

A wrapper stays on its object. Outside the replicas of our strategies, it only calls Keras's method.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_owners, keras_training
from shared_vars._tf.classes import wrap_method
from shared_vars.replica_steps import (
    batch_norm,
    losses,
    metrics,
    penalties,
    refusals,
    seeds,
    shares,
)


def adopt_builder(builder: Any) -> None:
    """For an object that makes a variable. A step may use it without opening a name scope."""
    if isinstance(builder, keras.random.SeedGenerator):
        wrap_method(builder, "next", seeds.next_seed)
    elif isinstance(builder, keras.layers.BatchNormalization):
        wrap_method(builder, "_moments", batch_norm.moments)
    elif isinstance(builder, keras.Optimizer):
        wrap_method(builder, "apply", refusals.apply_gradients)
    elif isinstance(builder, keras.Metric):
        _adopt_metric(builder)


def adopt_layer(layer: Any) -> None:
    """For a layer that a replica calls, or that belongs to the model whose step it runs."""
    for builder in (layer, *keras_training.seed_generators(layer)):
        adopt_builder(builder)
    wrap_method(layer, "_get_own_losses", penalties.own_losses)
    wrap_method(layer, "_get_regularization_losses", penalties.weight_losses)
    if type(layer) is keras.layers.GlobalAveragePooling1D and not keras_training.pools_no_rows():
        wrap_method(layer, "call", _pool_with_a_spare_row)
    if isinstance(layer, keras.Model):
        adopt_model(layer)
        for metric in layer.metrics:  # Those that Keras builds late make their variables unseen.
            _adopt_metric(metric)


def adopt_model(model: Any) -> None:
    """For a model that is compiled or called. A loop may use its loss without calling it."""
    wrap_method(model, "compute_loss", losses.compute_loss)
    wrap_method(model, "_compute_loss", losses.compute_loss_for_keras)
    wrap_method(model, "get_metrics_result", metrics.results_as_tensors)
    wrap_method(model, "_aggregate_additional_loss", penalties.part_of)


def adopt_state(layer: Any) -> None:
    """For a layer whose call is beginning. It may have made its variables just now."""
    keeps_own_rows = getattr(layer, "stateful", False)
    if keeps_own_rows or keras_owners.is_built_in(layer.call):
        return
    for state in keras_training.own_state(layer):
        if isinstance(state, keras.Variable) and state.synchronization != "on_read":
            wrap_method(state, "assign", _assign_state)


def adopt_loss(loss: Any) -> None:
    """For a Loss whose call is beginning."""
    wrap_method(loss, "call", losses.weighted_values)


def _adopt_metric(metric: Any) -> None:
    for inner in keras_training.inner_metrics(metric):
        _adopt_metric(inner)
    wrap_method(metric, "result", metrics.note_result)
    update = type(metric).update_state
    if update in (keras.metrics.Mean.update_state, keras.metrics.Sum.update_state):
        wrap_method(metric, "update_state", metrics.update_tracker)
    elif update is keras.metrics.MeanMetricWrapper.update_state or not keras_owners.is_built_in(
        update
    ):
        wrap_method(metric, "update_state", metrics.update_over_all_rows)


def _assign_state(variable: Any, assign: Any, value: Any) -> Any:
    share = shares.current()
    if share is not None and not keras_training.in_stateless_scope():
        if share.in_own_graph():
            share.former_state.setdefault(id(variable), (variable, tf.identity(variable.value)))
        refusals.check_state(share, variable, value)
    return assign(value)


def _pool_with_a_spare_row(layer: Any, former: Any, inputs: Any, mask: Any = None) -> Any:
    if mask is None or inputs.shape[0] or shares.current() is None:
        return former(inputs, mask)
    spare = [[0, 1], [0, 0], [0, 0]]
    mask = tf.pad(tf.cast(mask, tf.float32), spare[:2], constant_values=1)
    return former(tf.pad(inputs, spare), mask)[:-1]
