"""The loss, metrics and optimizer of a compiled Keras 3 model, which its first step builds."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf

from shared_vars._tf import one_device
from shared_vars._tf.classes import unwrap_method, wrap_method

_PARTS = ("_compile_loss", "_compile_metrics")
_BUILT_FOR = "shared_vars_built_for"
# For each optimizer that has yet to build, its model.
_models: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def watch_builds(model: Any) -> None:
    """Notes what the parts are built for, and keeps their building from costing a second trace."""
    for part in _parts(model).values():
        if not part.built:
            wrap_method(part, "build", _build)


def give_slots_to_all_weights(model: Any) -> None:
    """Has the model's optimizer build for all its trainable weights, whichever it is given first.

    Under TensorFlow's strategy Keras does that for any model with a `call`. So a step may train
    some weights and then others, and Keras can load the optimizer of a step that trains only some.
    """
    import keras

    optimizer = model.optimizer
    if optimizer is not None and not optimizer.built and type(model).call is not keras.Model.call:
        _models[optimizer] = weakref.ref(model)
        wrap_method(optimizer, "build", _build_for_all)


def built_for(model: Any) -> dict[str, Any]:
    """By part, the shapes and dtypes of the labels and predictions that built it, as JSON data."""
    import keras

    parts = ((name, vars(part).get(_BUILT_FOR)) for name, part in _parts(model).items())
    return {name: keras.saving.serialize_keras_object(x) for name, x in parts if x is not None}


def build(model: Any, recorded: dict[str, Any]) -> None:
    """Makes the parts' variables without a step. `recorded` is a result of `built_for`."""
    import keras
    from keras.src import backend

    for name, part in _parts(model).items():
        if name in recorded and not part.built:
            # Some metrics make their variables only when they are first updated.
            call = part.update_state if isinstance(part, keras.Metric) else part.build
            with model.distribute_strategy.scope():
                arguments = keras.saving.deserialize_keras_object(recorded[name])
                backend.compute_output_spec(call, *arguments)


def _parts(model: Any) -> dict[str, Any]:
    return {name: getattr(model, name) for name in _PARTS if getattr(model, name) is not None}


def _build(part: Any, stock: Any, y_true: Any, y_pred: Any) -> None:
    import keras

    def symbolic(value: Any) -> Any:
        is_tensor = tf.is_tensor(value) or isinstance(value, keras.KerasTensor)
        return keras.KerasTensor(value.shape, value.dtype) if is_tensor else value

    with one_device.making_only_variables():
        stock(y_true, y_pred)
    vars(part)[_BUILT_FOR] = keras.tree.map_structure(symbolic, [y_true, y_pred])


def _build_for_all(optimizer: Any, build: Any, /, *args: Any, **kwargs: Any) -> None:
    unwrap_method(optimizer, "build", _build_for_all)
    model = _models.pop(optimizer, lambda: None)()
    if model is not None and len(args) == 1:
        given = {id(_inner(x)): x for x in args[0]}
        weights = {id(_inner(x)): x for x in model.trainable_variables}
        args = (list((given if weights.keys() <= given.keys() else weights | given).values()),)
    build(*args, **kwargs)


def _inner(variable: Any) -> Any:
    """A step may pass a Keras variable, or the TensorFlow variable that it holds."""
    return getattr(variable, "_value", variable)
