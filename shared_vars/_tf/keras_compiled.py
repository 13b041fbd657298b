"""The loss, metrics and optimizer of a compiled Keras 3 model, which its first step builds."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import one_device
from shared_vars._tf.classes import unwrap_method, wrap_method

_PARTS = ("_compile_loss", "_compile_metrics")
_BUILT_FOR = "shared_vars_built_for"
# For each loss, metrics or optimizer that has yet to build, its model.
_models: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def leave_to_first_step(model: Any) -> None:
    """Prepares what is not built yet for being built in a step, at the cost of no second trace."""
    import keras

    wrappers: dict[Any, Any] = dict.fromkeys(_parts(model).values(), _build_and_record)
    if model.optimizer is not None and type(model).call is not keras.Model.call:
        wrappers[model.optimizer] = _build_for_all_weights
    for part, wrapper in wrappers.items():
        if not part.built:
            _models[part] = weakref.ref(model)
            wrap_method(part, "build", wrapper)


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


@contextlib.contextmanager
def _building(part: Any, wrapper: Any) -> Iterator[Any]:
    """Gives the part's model, or None if that is gone or the part is a copy.

    Variables are made at once here, unseen by the trace, which would otherwise be made again.
    """
    model = _models.get(part, lambda: None)()
    if model is None:
        yield None
    else:
        with one_device.OneDevice(model.distribute_strategy, None).scope():
            yield model
    unwrap_method(part, "build", wrapper)


def _build_and_record(part: Any, stock: Any, y_true: Any, y_pred: Any) -> None:
    import keras

    def symbolic(value: Any) -> Any:
        is_tensor = tf.is_tensor(value) or isinstance(value, keras.KerasTensor)
        return keras.KerasTensor(value.shape, value.dtype) if is_tensor else value

    with _building(part, _build_and_record):
        stock(y_true, y_pred)
    vars(part)[_BUILT_FOR] = keras.tree.map_structure(symbolic, [y_true, y_pred])


def _build_for_all_weights(optimizer: Any, stock: Any, /, *args: Any, **kwargs: Any) -> None:
    """Under TensorFlow's strategy, the optimizer of a model with a `call` has slots for them all.

    So a step may train some weights and then others, and Keras can load what it has saved.
    """
    with _building(optimizer, _build_for_all_weights) as model:
        if model is not None and len(args) == 1:
            given = {id(_inner(x)): x for x in args[0]}
            weights = {id(_inner(x)): x for x in model.trainable_variables}
            args = (list((given if weights.keys() <= given.keys() else weights | given).values()),)
        stock(*args, **kwargs)


def _inner(variable: Any) -> Any:
    """A step may pass a Keras variable, or the TensorFlow variable that it holds."""
    return getattr(variable, "_value", variable)
