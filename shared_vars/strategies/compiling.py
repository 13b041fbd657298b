"""Gives a model to the strategy in whose scope it is compiled, wherever it was made."""
# ruff: noqa: SLF001

from __future__ import annotations

import contextlib
import sys
import traceback
from typing import Any

import tensorflow as tf

from shared_vars._tf.classes import wrap_method
from shared_vars.variables import one_device, scopes, variable_copies


def keep_in_own_scope(model: Any) -> None:
    """Has a Keras 3 model open its strategy's scope where it needs to, as tf_keras's models do."""
    wrap_method(model, "compile", _compile)
    for name in ("fit", "evaluate", "predict"):
        wrap_method(model, name, _read_batches)


def _compile(model: Any, compile: Any, /, *args: Any, **kwargs: Any) -> Any:
    with one_device.scope_unless_in_one(model.distribute_strategy):
        return compile(*args, **kwargs)


def _read_batches(model: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow's iterators refuse the scope of any other strategy than their own."""
    own = model.distribute_strategy
    with contextlib.nullcontext() if scopes.in_charge(own) is own else own.scope():
        return method(*args, **kwargs)


def take_model(strategy: Any, model: Any) -> None:
    """For a Keras 3 model that is being compiled."""
    from shared_vars import optimizers  # This imports Keras.

    for weight in model.trainable_weights:
        variable_copies.require_trainable(strategy, weight._value)
    vars(model)["_distribute_strategy"] = strategy
    keep_in_own_scope(model)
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
