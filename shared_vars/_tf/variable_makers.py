"""Reads from TensorFlow, Keras and Sonnet what they are making a variable for, and how."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.variable_scope import _LazyEvalTensor

# The functions that make an optimizer's slot or a moving average, in all four libraries.
_SLOT_MAKERS = frozenset(
    {"add_variable_from_reference", "add_slot", "_create_slot_var", "variable_like"}
)


def name_of(owner: Any) -> str | None:
    """The name that an object was given. It runs none of the object's properties."""
    attributes = getattr(owner, "__dict__", {})
    name = attributes.get("name", attributes.get("_name"))
    return name if isinstance(name, str) and name else None


def keras_variable(frame: FrameType) -> Any:
    """The Keras 3 variable that `frame` is making a `tf.Variable` for, or None."""
    if frame.f_code.co_name in ("_initialize_with_initializer", "_deferred_initialize"):
        return frame.f_locals.get("self")
    return None


def deferred_variable(frame: FrameType) -> Any:
    """As `keras_variable`, but only if Keras put off making it until after a symbolic call."""
    return keras_variable(frame) if frame.f_code.co_name == "_deferred_initialize" else None


def keras_weight_and_layer() -> tuple[Any, Any]:
    """The Keras 3 variable that is making its `tf.Variable`, and the nearest layer at work."""
    frame: FrameType | None = sys._getframe()
    weight = None
    while frame is not None:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("keras.src.backend.tensorflow") and name == "_initialize":
            weight = frame.f_locals["self"]
        elif weight is not None and module == "keras.src.layers.layer" and "self" in frame.f_locals:
            return weight, frame.f_locals["self"]
        frame = frame.f_back
    return weight, None


def sublayers(layer: Any) -> list[Any]:
    """The layers that a Keras 3 layer holds directly."""
    return getattr(layer, "__dict__", {}).get("_layers", [])


def deferred_variables() -> list[Any]:
    """The Keras 3 variables that wait for this thread's symbolic call to return."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    return list(state.get_global_attribute("uninitialized_variables") or ()) if state else []


def fail_deferred_variables(error: Exception) -> None:
    """Makes the Keras 3 variables that still wait to be made raise `error` when they are read.

    Keras discards an error in making one, and then runs their initializers for every read.
    """

    def initializer(*args: Any, **kwargs: Any) -> None:
        raise error

    for variable in deferred_variables():
        if variable._value is None:
            variable._initializer = initializer
    state = sys.modules["keras.src.backend.common.global_state"]
    state.set_global_attribute("uninitialized_variables", [])


def slotted_variable_id(frame: FrameType) -> str | None:
    """The unique id of the variable that `frame` is making a slot for, or None."""
    code = frame.f_code
    if code.co_name not in _SLOT_MAKERS:
        return None
    subject = frame.f_locals.get(code.co_varnames[code.co_varnames[0] == "self"])
    return getattr(getattr(subject, "_value", subject), "_unique_id", None)


def active_creators() -> list[Any]:
    """The creators that a `tf.Variable` made now would pass through."""
    return [creator for _, creator in tf.compat.v1.get_default_graph()._variable_creator_stack]


def regularized_variable(loss: Any) -> Any:
    """The variable for which `get_variable` made a regularization loss. None for other values."""
    if not isinstance(loss, _LazyEvalTensor):
        return None
    function = loss._thunk
    return function.__closure__[function.__code__.co_freevars.index("v")].cell_contents
