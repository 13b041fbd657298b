"""Private parts of Keras 3's layers, losses and metrics. Importing this imports Keras."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.losses.loss import apply_mask, reduce_weighted_values
from keras.src.trainers.compile_utils import CompileLoss

from shared_vars._tf.classes import wrap_method

__all__ = [
    "CompileLoss",
    "apply_mask",
    "get_keras_mask",
    "in_stateless_scope",
    "in_symbolic_scope",
    "reduce_weighted_values",
    "set_keras_mask",
]

_LAYER_CALL = inspect.unwrap(keras.Layer.__call__).__code__
_LOSS_CALLS = (keras.Loss.__call__.__code__, CompileLoss.__call__.__code__)


@dataclasses.dataclass
class Call:
    """A layer's or a loss's call that has begun.

    Attributes:
        callee: The layer or the loss.
        args: A layer's positional arguments. For a loss, the targets, predictions and weights.
        kwargs: A layer's keyword arguments.
        context: What the enclosing layers pass down to a layer, such as `training`.
        outputs: What a layer has returned.
        inner: The calls that it has made itself.
    """

    callee: Any
    args: Any
    kwargs: Any = None
    context: Any = None
    outputs: Any = None
    inner: list[Call] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def watching_calls(watch: Callable[[Call], Any]) -> Iterator[None]:
    """Runs each call of a layer or a loss in this thread within the context manager `watch(call)`.

    Keras has no hook for this. But each call opens a name scope, so for the length of the block
    the thread's stack of those is a list that sees who adds to it.
    """
    watched: dict[int, Any] = {}

    class Stack(list[Any]):
        def append(self, scope: Any) -> None:
            frame = sys._getframe(2)
            call = _call_in(frame)
            if call is not None:
                manager = watch(call)
                manager.__enter__()
                watched[len(self)] = manager, call, frame
            super().append(scope)

        def pop(self, *args: Any) -> Any:
            scope = super().pop(*args)
            if len(self) in watched:
                manager, call, frame = watched.pop(len(self))
                call.outputs = frame.f_locals.get("outputs")
                manager.__exit__(None, None, None)
            return scope

    usual = global_state.get_global_attribute("name_scope_stack")
    with _global("name_scope_stack", Stack(usual or ())):
        yield


def _call_in(frame: FrameType) -> Call | None:
    # Keras 3.10 also opens a scope for `build`, before the call has a context.
    if frame.f_code is _LAYER_CALL and "call_context" in frame.f_locals:
        names = frame.f_locals
        context = copy.copy(global_state.get_global_attribute("current_call_ctx"))
        return Call(names["self"], names["args"], names["kwargs"], context)
    if frame.f_code in _LOSS_CALLS:
        names = frame.f_locals
        return Call(names["self"], (names["y_true"], names["y_pred"], names["sample_weight"]))
    return None


def repeat(call: Call, arguments: Any, state: Any, stand_in: Any) -> list[Any]:
    """Repeats a layer's call with other arguments, and returns what it passes to `add_loss`.

    The repeat changes no variable, and no attribute of a layer.

    Args:
        call: The call.
        arguments: Its positional and its keyword arguments.
        state: Variables, each with the value that the layer is to find in it.
        stand_in: Runs each of `call.inner`, given its position and a function that makes it.
    """
    context = copy.copy(call.context)
    context.entry_layer = None  # An outermost layer would clear the losses that are there.
    scope = keras.StatelessScope(state, collect_losses=True)
    inner = [x.callee for x in call.inner if isinstance(x.callee, keras.Layer)]
    layers = {id(x): x for top in (call.callee, *inner) for x in layers_in(top)}.values()
    attributes = [dict(vars(x)) for x in layers]
    pending = [at for at, x in enumerate(call.inner) if isinstance(x.callee, keras.Layer)]
    is_nested = False

    def inner_call(layer: Any, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_nested
        if is_nested or not pending or call.inner[pending[0]].callee is not layer:
            return usual(*args, **kwargs)
        is_nested = True
        outputs = stand_in(pending.pop(0), lambda: usual(*args, **kwargs))
        is_nested = False
        return outputs

    try:
        for layer in layers:
            vars(layer)["_loss_ids"] = set()
        for layer in inner:
            wrap_method(layer, "call", inner_call)
        with _global("current_call_ctx", context), scope:
            call.callee(*arguments[0], **arguments[1])
        return [x for x in scope.losses if id(x) in call.callee._loss_ids]
    finally:
        for layer, former in zip(layers, attributes):
            vars(layer).clear()
            vars(layer).update(former)


@contextlib.contextmanager
def _global(name: str, value: Any) -> Iterator[None]:
    usual = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, usual)


def layers_in(layer: Any) -> list[Any]:
    """The layer and all layers below it."""
    return layer._flatten_layers()


def seed_generators(layer: Any) -> list[Any]:
    """The layer's own seed generators."""
    return layer._seed_generators


def own_state(layer: Any) -> list[Any]:
    """The layer's own variables that no optimizer trains."""
    return layer._non_trainable_variables


def added_losses(layer: Any) -> Any:
    """The list to which the layer's `add_loss` appends."""
    return layer._losses


def set_added_losses(layer: Any, losses: Any) -> None:
    """Replaces that list."""
    vars(layer)["_losses"] = losses


@functools.cache
def averages_activity_penalties() -> bool:
    """Whether Keras divides an activity penalty by the number of rows."""
    with tf.init_scope():
        layer = keras.layers.Identity(activity_regularizer=keras.regularizers.L1(1.0), name="probe")
        layer(keras.ops.ones([2, 1]))
        return float(layer.losses[0]) < 2


@functools.cache
def pools_no_rows() -> bool:
    """Whether GlobalAveragePooling1D takes a masked batch of no rows. Up to 3.13 it does not."""
    with tf.init_scope():
        layer = keras.layers.GlobalAveragePooling1D(name="probe")
        try:
            layer.call(tf.zeros([0, 1, 1]), tf.zeros([0, 1], tf.bool))
        except tf.errors.InvalidArgumentError:
            return False
    return True


def losses_given(model: Any) -> list[Any]:
    """The names, functions and Loss objects that `compile` was given."""
    return keras.tree.flatten(model._compile_loss._user_loss) if model._compile_loss else []


def loss_tracker(model: Any) -> Any:
    """The metric that logs the total loss, or None before `compile`."""
    return model._loss_tracker


def inner_metrics(metric: Any) -> list[Any]:
    """The metrics that a metric holds."""
    return [*metric._metrics, *getattr(metric, "metrics", ())]


def function_options(loss: Any) -> dict[str, Any]:
    """The keyword arguments with which a loss calls the function that it wraps."""
    return getattr(loss, "_fn_kwargs", {})


def reduction_axes(normalization: Any) -> list[int]:
    """The axes over which a BatchNormalization takes its moments."""
    return list(normalization._reduction_axes)


def set_global_seed_generator(generator: Any) -> None:
    """Sets what this thread draws from when a random op of Keras is given no seed."""
    global_state.set_global_attribute("global_seed_generator", generator)


def metric_function(metric: Any) -> Any:
    """The function whose values a MeanMetricWrapper averages."""
    return metric._fn
