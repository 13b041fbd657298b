"""Gives a model to the strategy in whose scope it is compiled, wherever it was made."""
# ruff: noqa: SLF001

from __future__ import annotations

import sys
import traceback
from typing import Any

import tensorflow as tf

from shared_vars._tf.classes import wrap_method
from shared_vars.variables import one_device, variable_copies


def in_own_scope(model: Any, compile: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Outside every scope, a Keras 3 model is compiled in its own, as tf_keras's models are."""
    with one_device.scope_unless_in_one(model.distribute_strategy):
        return compile(*args, **kwargs)


def take_model(strategy: Any, model: Any) -> None:
    """For a Keras 3 model that is being compiled."""
    from shared_vars import optimizers  # This imports Keras.

    for weight in model.trainable_weights:
        variable_copies.require_trainable(strategy, weight._value)
    vars(model)["_distribute_strategy"] = strategy
    wrap_method(model, "compile", in_own_scope)
    if model.optimizer is not None:
        optimizers.adopt_from_outside(model.optimizer, strategy)


def take_legacy_model(strategy: Any, arguments: dict[str, Any]) -> None:
    """Looks for a tf_keras model in `compile`, which makes a counter with these arguments."""
    if arguments.get("aggregation") is not tf.VariableAggregation.ONLY_FIRST_REPLICA:
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_legacy = frame.f_globals.get("__name__", "").startswith("tf_keras.")
        if is_legacy and frame.f_code.co_name == "_configure_steps_per_execution":
            vars(frame.f_locals["self"])["_distribution_strategy"] = strategy
