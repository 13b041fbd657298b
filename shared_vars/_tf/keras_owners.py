"""Tells which Keras 3 objects are at work, without importing Keras."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.tf_method_target import TfMethodTarget

_STEPS = ("train_step", "test_step", "predict_step")


def is_imported() -> bool:
    """Whether the program has imported Keras 3, with TensorFlow as its backend."""
    return "keras.src.backend.tensorflow.trainer" in sys.modules


def seeds_in_python(module: str) -> bool:
    """Whether it is a module of Keras that takes a seed from `random` when it is given none."""
    return module.startswith(("keras.src.initializers", "keras.src.layers", "keras.src.random"))


def building() -> list[Any]:
    """The layers, seed generators, metrics and optimizers being built or run, outermost first."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    scopes = state.get_global_attribute("name_scope_stack") if state else None
    return [scope.caller for scope in scopes or () if scope.caller is not None]


def compiling() -> Any:
    """The model whose `compile` is running, or None. It makes a metric named "loss" there."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "compile" and module == "keras.src.trainers.trainer":
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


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


def instance_of(fn: Any) -> Any:
    """The object whose method `fn` is, or None. The method may be a tf.function."""
    if isinstance(fn, tf.__internal__.function.Function):
        fn = fn.python_function
    instance = getattr(inspect.unwrap(fn, stop=inspect.ismethod), "__self__", None)
    return instance.target if isinstance(instance, TfMethodTarget) else instance
