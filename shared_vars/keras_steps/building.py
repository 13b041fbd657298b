"""The loss, metrics and optimizer of a compiled Keras 3 model, which its first step builds.

A trace that makes variables is made again, because its Python may have seen the unbuilt state.
Keras's own steps do not depend on that state, so for them the variables are made unseen.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_owners, keras_trainer
from shared_vars._tf.classes import unwrap_method, wrap_method
from shared_vars.variables import one_device

_COMPILED = ("_compile_loss", "_compile_metrics")
_USERS = ("train_step", "test_step", "compute_loss", "compute_metrics")
# For each loss, metrics or optimizer that has yet to build, its model.
_models: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
# For each loss or metrics that a step has built, symbolic labels and predictions like its first.
_built_for: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def leave_to_first_step(model: Any) -> None:
    """Prepares what is not built yet for being built in a step."""
    import keras

    wrappers: dict[Any, Any] = dict.fromkeys(_compiled(model).values(), _build_and_record)
    if model.optimizer is not None and type(model).call is not keras.Model.call:
        wrappers[model.optimizer] = _build_for_all_weights
    for compiled, wrapper in wrappers.items():
        if not compiled.built:
            _models[compiled] = weakref.ref(model)
            wrap_method(compiled, "build", wrapper)


def build_optimizer_ahead(model: Any, is_for_replicas: bool) -> None:
    """Builds the optimizer before a training step is traced, if it is known which weights it gets.

    That is so for Keras's own step, and for one that was written for TensorFlow's strategy.
    """
    optimizer = model.optimizer
    if optimizer is None or optimizer not in _models or optimizer.built:
        return
    is_known = is_for_replicas or keras_owners.is_built_in(model.train_step)
    if is_known and all(layer.built for layer in keras_owners.layers_in(model)):
        with _unseen(model):
            optimizer.build(model.trainable_variables)


def built_for(model: Any) -> dict[str, Any]:
    """The types of the labels and predictions that built the loss and the metrics, as JSON."""
    import keras

    records = ((name, _built_for.get(compiled)) for name, compiled in _compiled(model).items())
    return {name: keras.saving.serialize_keras_object(x) for name, x in records if x is not None}


def build(model: Any, recorded: dict[str, Any]) -> None:
    """Makes their variables without a step. `recorded` is a result of `built_for`."""
    import keras

    for name, compiled in _compiled(model).items():
        if name in recorded and not compiled.built:
            # Some metrics make their variables only when they are first updated.
            call = compiled.update_state if isinstance(compiled, keras.Metric) else compiled.build
            with model.distribute_strategy.scope():
                arguments = keras.saving.deserialize_keras_object(recorded[name])
                keras_trainer.trace_only(call, *arguments)


def _compiled(model: Any) -> dict[str, Any]:
    return {name: getattr(model, name) for name in _COMPILED if getattr(model, name) is not None}


def _model_of(compiled: Any) -> Any:
    """None if the model is gone, or `compiled` is a copy."""
    return _models.get(compiled, lambda: None)()


def _unseen(model: Any) -> contextlib.AbstractContextManager[None]:
    """In this scope the strategy makes variables at once, and no trace is told of them."""
    return one_device.OneDevice(model.distribute_strategy).scope()


def _build_and_record(compiled: Any, stock: Any, y_true: Any, y_pred: Any) -> None:
    import keras

    def symbolic(value: Any) -> Any:
        is_tensor = tf.is_tensor(value) or isinstance(value, keras.KerasTensor)
        return keras.KerasTensor(value.shape, value.dtype) if is_tensor else value

    model = _model_of(compiled)
    is_keras_own = model is not None and all(
        keras_owners.is_built_in(getattr(model, name)) for name in _USERS
    )
    with _unseen(model) if is_keras_own else contextlib.nullcontext():
        stock(y_true, y_pred)
    _built_for[compiled] = keras.tree.map_structure(symbolic, [y_true, y_pred])
    unwrap_method(compiled, "build", _build_and_record)


def _build_for_all_weights(optimizer: Any, stock: Any, /, *args: Any, **kwargs: Any) -> None:
    """Under TensorFlow's strategy, the optimizer of a model with a `call` has slots for them all.

    So a step may train some weights and then others, and Keras can load what it has saved.
    """
    model = _model_of(optimizer)
    if model is not None and len(args) == 1:
        given = {id(_inner(x)): x for x in args[0]}
        weights = {id(_inner(x)): x for x in model.trainable_variables}
        args = (list((given if weights.keys() <= given.keys() else weights | given).values()),)
    stock(*args, **kwargs)
    unwrap_method(optimizer, "build", _build_for_all_weights)


def _inner(variable: Any) -> Any:
    """A step may pass a Keras variable, or the TensorFlow variable that it holds."""
    return getattr(variable, "_value", variable)
