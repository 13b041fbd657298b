"""Tells which Keras objects are being made, built or run, without importing Keras."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.tf_method_target import TfMethodTarget

from shared_vars._tf import variable_makers

_REMAT_STACK = "remat_scope_stack"
_STEPS = ("train_step", "test_step", "predict_step")


def is_imported() -> bool:
    """Whether the program has imported Keras 3, with TensorFlow as its backend."""
    return "keras.src.backend.tensorflow.trainer" in sys.modules


def building() -> list[Any]:
    """The layers, seed generators, metrics and optimizers being built or run, outermost first."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    scopes = state.get_global_attribute("name_scope_stack") if state else None
    return [scope.caller for scope in scopes or () if scope.caller is not None]


def compiling() -> Any:
    """The model whose `compile` is running, or None. It makes a metric named "loss" there."""
    code = inspect.unwrap(sys.modules["keras"].Model.compile).__code__
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is code:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def on_new_layer(owner: Any, callback: Callable[[Any], None]) -> None:
    """While `owner` lives, shows `callback` each Keras 3 layer that this thread constructs."""
    if is_imported():
        state = sys.modules["keras.src.backend.common.global_state"]
        stack = state.get_global_attribute(_REMAT_STACK)
        if not isinstance(stack, _WatchedStack):
            stack = _WatchedStack(stack or ())
            state.set_global_attribute(_REMAT_STACK, stack)
        stack.callbacks[owner] = callback


def on_new_layer_under(creator: Any, callback: Callable[[Any], None]) -> None:
    """Likewise, for the layers that are constructed in a scope of `creator`."""
    weak = weakref.ref(creator)

    def if_active(layer: Any) -> None:
        if any(weak() is other for other in variable_makers.active_creators()):
            callback(layer)

    on_new_layer(creator, if_active)


class _WatchedStack(list[Any]):
    """A thread's stack of RematScopes, for as long as someone wants to see new layers.

    Keras has no hook for those. But each layer's constructor asks whether this stack is empty.
    """

    def __init__(self, scopes: Iterable[Any]) -> None:
        super().__init__(scopes)
        self.callbacks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        asker = sys._getframe(2)
        if not self.callbacks:
            state = sys.modules["keras.src.backend.common.global_state"]
            state.set_global_attribute(_REMAT_STACK, list(self))
        elif asker.f_code.co_name == "__init__":
            made = asker.f_locals["self"]
            if isinstance(made, sys.modules["keras"].Layer):
                for callback in list(self.callbacks.values()):
                    callback(made)
        return len(self) > 0


def is_tf_keras_layer(value: Any) -> bool:
    tf_keras = sys.modules.get("tf_keras")
    return tf_keras is not None and isinstance(value, tf_keras.layers.Layer)


def is_tf_keras_model(value: Any) -> bool:
    return is_tf_keras_layer(value) and isinstance(value, sys.modules["tf_keras"].Model)


def layers_in(layer: Any) -> list[Any]:
    """A layer of Keras 3 or tf_keras, and those that it holds at any depth."""
    return list(layer._flatten_layers())


def has_yet_to_build(layer: Any) -> bool:
    """Whether it is a layer, of Keras 3 or tf_keras, with a `build` of its own that has not run."""
    is_default = hasattr(inspect.unwrap(layer.build), "_is_default")
    return not getattr(layer, "built", False) and not is_default


def step_of(fn: Any) -> tuple[Any, str] | None:
    """If `fn` is a step of a Keras 3 model, the model and the name of the step's method."""
    if not is_imported():
        return None
    inner = inspect.unwrap(fn, stop=inspect.ismethod)
    names: tuple[str, ...] = ()
    if inspect.ismethod(inner):
        model = instance_of(inner)
        names = tuple(
            name for name in _STEPS if inner.__name__ == name or getattr(model, name, None) == fn
        )
    elif inspect.isfunction(inner) and ".make_predict_function." in inner.__qualname__:
        model, names = inspect.getclosurevars(inner).nonlocals.get("self"), ("predict_step",)
    if names and isinstance(model, sys.modules["keras"].Model):
        return model, names[0]
    return None


def python_function(fn: Any) -> Any:
    """The plain function behind a method, a decorator or a tf.function."""
    if isinstance(fn, tf.__internal__.function.Function):
        fn = fn.python_function
    fn = inspect.unwrap(fn)
    return getattr(fn, "__func__", fn)


def is_built_in(fn: Any) -> bool:
    """Whether a function or a method is Keras's own."""
    return (getattr(python_function(fn), "__module__", None) or "").startswith("keras.src.")


def instance_of(fn: Any) -> Any:
    """The object whose method `fn` is, or None. The method may be a tf.function."""
    if isinstance(fn, tf.__internal__.function.Function):
        fn = fn.python_function
    instance = getattr(inspect.unwrap(fn, stop=inspect.ismethod), "__self__", None)
    return instance.target if isinstance(instance, TfMethodTarget) else instance
