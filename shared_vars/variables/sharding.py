"""Decides which new variables are sharded, and makes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, runtime, variable_makers
from shared_vars.variables import keras_weights, mirrored_variables, one_device
from shared_vars.variables.cuts import Cut
from shared_vars.variables.sharded import SplitVariable, host_of

SMALLEST_BYTES = 256 * 1024  # A smaller variable saves less than its gathers cost.


def create(strategy: Any, mirror: Callable[..., Any], **arguments: Any) -> Any:
    """A sharded variable if it is large and can be one, or else what `mirror` makes of it."""
    shape, dtype = tf.TensorShape(arguments.get("shape")), arguments.get("dtype")
    if dtype is not None and shape.is_fully_defined() and not is_large(shape, tf.as_dtype(dtype)):
        return mirror(**arguments)
    weight, layer = variable_makers.keras_weight_and_layer()
    reason = _reason_in_arguments(strategy, arguments, weight is not None)
    if reason is None:
        with tf.init_scope(), one_device.stop_recording(), tf.device(host_of(strategy)):
            arguments["initial_value"] = value = runtime.initial_tensor(arguments)
            cut = Cut.of(value.shape, len(strategy.extended.worker_devices))
            reason = _reason_in_value(value, arguments.get("shape"), cut)
            if cut is not None and reason is None and is_large(value.shape, value.dtype):
                if weight is not None:
                    keras_weights.specialize(weight)
                if layer is not None:
                    keras_weights.add_weights_in_scope(layer, strategy)
                return _sharded(strategy, cut, arguments)
    variable = mirror(**arguments)
    mirrored_variables.specialize(variable, reason)
    return variable


def is_large(shape: tf.TensorShape, dtype: tf.DType) -> bool:
    return (shape.num_elements() or 0) * dtype.size >= SMALLEST_BYTES


def reason_against(variable: tf.Variable) -> str | None:
    """Why a large variable that was made with shard=True is mirrored."""
    reason = getattr(variable, "why_not_sharded", None)
    is_small = variable.shape.is_fully_defined() and not is_large(variable.shape, variable.dtype)
    return None if is_small else reason


def _reason_in_arguments(strategy: Any, arguments: dict[str, Any], by_keras: bool) -> str | None:
    value, beside = arguments.get("initial_value"), arguments.get("colocate_with")
    if len(strategy.extended.worker_devices) == 1:
        return "the worker has one device"
    if arguments.get("synchronization") == tf.VariableSynchronization.ON_READ:
        return "it is synchronized on read"
    if arguments.get("aggregation") not in (None, tf.VariableAggregation.NONE):
        return "it aggregates the replicas' writes"
    if beside is not None and not isinstance(beside, SplitVariable):
        return "it is placed with a variable that is not sharded"
    if value is None:
        return "it is loaded from a SavedModel, whose functions need all of it"
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "it is made in a TF1 graph"
    if not tf.executing_eagerly() and not (by_keras and callable(value)):
        return "its first value is computed in a tf.function"
    return None


def _reason_in_value(value: tf.Tensor, shape: Any, cut: Cut | None) -> str | None:
    is_number = value.dtype.is_floating or value.dtype.is_integer or value.dtype.is_complex
    # TensorFlow cannot concatenate 4-bit integers. Keras packs two of them into each int8.
    if not (is_number or value.dtype.is_bool) or value.dtype.name.endswith(("int2", "int4")):
        return f"its dtype is {value.dtype.name}"
    if shape is not None and tf.TensorShape(shape) != value.shape:
        return "its shape is not fixed"
    return "each of its axes is shorter than the number of devices" if cut is None else None


def _sharded(strategy: Any, cut: Cut, arguments: dict[str, Any]) -> SplitVariable:
    value = distribute.agreed_value(strategy.extended, host_of(strategy), arguments)
    name, trainable = arguments.get("name") or "Variable", arguments.get("trainable") is not False
    synchronization = arguments.get("synchronization") or tf.VariableSynchronization.AUTO
    constraint = arguments.get("constraint")
    return SplitVariable(strategy, value, cut, name, trainable, constraint, synchronization)
