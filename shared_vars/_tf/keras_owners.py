"""Tells which Keras objects are being made, built or run, without importing Keras."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.tf_method_target import TfMethodTarget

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


@contextlib.contextmanager
def on_new_layer(callback: Callable[[Any], None]) -> Iterator[None]:
    """Shows `callback` each Keras 3 layer that this thread constructs in the block.

    Keras has no hook for this. But each layer's constructor asks whether the thread's stack of
    RematScopes is empty, so for the length of the block that stack is a list that sees who asks.
    """
    if not is_imported():
        yield
        return
    state = sys.modules["keras.src.backend.common.global_state"]
    layer_class = sys.modules["keras"].Layer

    class Stack(list[Any]):
        def __bool__(self) -> bool:
            asker = sys._getframe(2)
            if asker.f_code.co_name == "__init__":
                made = asker.f_locals["self"]
                if isinstance(made, layer_class):
                    callback(made)
            return len(self) > 0

    usual = state.get_global_attribute("remat_scope_stack")
    state.set_global_attribute("remat_scope_stack", Stack(usual or ()))
    try:
        yield
    finally:
        state.set_global_attribute("remat_scope_stack", usual)


def is_tf_keras_layer(value: Any) -> bool:
    tf_keras = sys.modules.get("tf_keras")
    return tf_keras is not None and isinstance(value, tf_keras.layers.Layer)


def layers_in(layer: Any) -> list[Any]:
    """A layer of Keras 3 or tf_keras, and those that it holds at any depth."""
    return list(layer._flatten_layers())


def has_yet_to_build(layer: Any) -> bool:
    """Whether it is a layer, of Keras 3 or tf_keras, with a `build` of its own that has not run."""
    return not getattr(layer, "built", True) and not hasattr(layer.build, "_is_default")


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
