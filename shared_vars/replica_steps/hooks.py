"""All the methods of Keras objects that training like one device wraps.

A wrapper stays on its object. Outside the replicas of our strategies, it only calls Keras's method.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import autograph, keras_training
from shared_vars._tf.classes import wrap_method
from shared_vars.input import first_batch
from shared_vars.replica_steps import batch_norm, cautions, logs, losses, penalties, seeds, shares
from shared_vars.replica_steps.shares import Form
from shared_vars.replica_steps.user_code import is_users
from shared_vars.workers import fit


def meet_builder(builder: Any) -> None:
    """For an object that makes a variable. These wrappers work in any step that may use it."""
    if isinstance(builder, keras.random.SeedGenerator):
        wrap_method(builder, "next", seeds.next_seed)
    elif isinstance(builder, keras.layers.BatchNormalization):
        wrap_method(builder, "_moments", batch_norm.moments)


def meet_compiled(model: Any) -> None:
    """For a model that is being compiled. `train_on_batch` builds it before any step runs."""
    first_batch.build_from_composites(model)
    fit.adopt(model)


def meet_normalizations(model: Any) -> None:
    """For `sync_batch_norm` alone. A layer that Keras builds late makes its variables unseen."""
    for layer in keras_training.layers_in(model):
        meet_builder(layer)


def meet_layer(layer: Any) -> None:
    """For each layer that a step uses."""
    for builder in (layer, *keras_training.seed_generators(layer)):
        meet_builder(builder)
    wrap_method(layer, "_get_own_losses", penalties.own_losses)
    wrap_method(layer, "_get_regularization_losses", penalties.weight_losses)
    states = keras.tree.flatten(layer.states) if isinstance(layer, keras.layers.RNN) else []
    if is_users(layer.call) and not isinstance(layer, keras.layers.BatchNormalization):
        states = [*states, *keras_training.own_state(layer)]
    for state in states:
        if state is not None and state.aggregation == "none" and state.synchronization != "on_read":
            wrap_method(state, "assign", cautions.watch_assign)
    if type(layer) is keras.layers.GlobalAveragePooling1D and not keras_training.pools_no_rows():
        wrap_method(layer, "call", _pool_with_a_spare_row)
    if isinstance(layer, keras.Model):
        wrap_method(layer, "compute_loss", _compute_loss)
        wrap_method(layer, "_compute_loss", _compute_loss_for_keras)
        wrap_method(layer, "get_metrics_result", logs.keep_results)
        wrap_method(layer, "_aggregate_additional_loss", penalties.aggregate)


def meet_metric(metric: Any) -> None:
    """For each metric that a step uses."""
    wrap_method(metric, "result", logs.note_result)
    update = type(metric).update_state
    if update in (keras.metrics.Mean.update_state, keras.metrics.Sum.update_state):
        wrap_method(metric, "update_state", logs.update_tracker)
    elif update is keras.metrics.MeanMetricWrapper.update_state:
        wrap_method(metric, "update_state", logs.update_with_function)
    elif is_users(update):
        wrap_method(metric, "update_state", _update_users_metric)


def meet_late(compiled: Any) -> None:
    """For a compiled loss or metric, which may make the real ones only once the step calls it."""
    wrap_method(compiled, "build", _build)


def _build(compiled: Any, former: Any, *args: Any, **kwargs: Any) -> Any:
    result = former(*args, **kwargs)
    share = shares.current()
    if share is not None:
        share.step.meet([])
    return result


def _pool_with_a_spare_row(layer: Any, former: Any, inputs: Any, mask: Any = None) -> Any:
    if mask is None or inputs.shape[0] or shares.current() is None:
        return former(inputs, mask)
    spare = [[0, 1], [0, 0], [0, 0]]
    mask = tf.pad(tf.cast(mask, tf.float32), spare[:2], constant_values=1)
    return former(tf.pad(inputs, spare), mask)[:-1]


def _update_users_metric(metric: Any, former: Any, *args: Any, **kwargs: Any) -> Any:
    if shares.current() is None:
        return former(*args, **kwargs)
    for variable in keras_training.own_variables(metric):
        if variable.aggregation == "sum":
            wrap_method(variable, "assign", logs.assign_state)
    return autograph.converted(former)(*args, **kwargs)


def _compute_loss(model: Any, former: Any, *args: Any, **kwargs: Any) -> Any:
    share = shares.current()
    if share is None:
        return former(*args, **kwargs)
    if is_users(former):
        name = f"The loss of the model {model.name!r}"
        return losses.from_users_code(model, name, former, former, args, kwargs)
    if share.form is Form.PART or shares.in_control_flow():
        return former(*args, **kwargs)
    with share.handing_out(Form.WHOLE):
        loss = former(*args, **kwargs)
    return share.hand_out(loss) if loss.shape.rank == 0 else loss


def _compute_loss_for_keras(model: Any, former: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras's own steps come this way. They expect a part, and log it next."""
    share = shares.current()
    if share is None:
        return former(*args, **kwargs)
    with share.handing_out(Form.PART):
        loss = former(*args, **kwargs)
    share.keras_logs_next = True
    return loss
