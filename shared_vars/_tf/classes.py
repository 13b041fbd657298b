"""Specializes single TensorFlow and Keras objects, so that their classes stay as they are."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def added(method: F) -> F:
    """Marks a mixin's method as a new one. `mix_in` takes every other for an override."""
    vars(method)["added_by_mixin"] = True
    return method


def mix_in(instance: Any, mixin: type) -> None:
    """Makes `mixin`'s methods override those of this one object.

    Raises:
        RuntimeError: The object's class lacks a method that the mixin overrides.
    """
    if not isinstance(instance, mixin):
        base: type = type(instance)
        instance.__class__ = _subclass(mixin, base)


def wrap_method(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `instance.name(...)` calls `wrapper(instance, the_former_method, ...)`.

    This is for Keras's objects, whose class must not change because Keras saves its name. A
    wrapper that is already in place is not added again.

    Raises:
        RuntimeError: The object has no such method.
    """
    require(instance, name)
    former = layer = getattr(instance, name)
    while isinstance(layer, _WrappedMethod):
        if layer.wrapper is wrapper:
            return
        layer = layer.__wrapped__
    vars(instance)[name] = _WrappedMethod(instance, former, wrapper)


def unwrap_method(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Undoes `wrap_method`, unless the method has been wrapped again or replaced since."""
    method = vars(instance).get(name)
    if isinstance(method, _WrappedMethod) and method.wrapper is wrapper:
        former = vars(instance)[name] = method.__wrapped__
        if inspect.ismethod(former) and former.__func__ is getattr(type(instance), name, None):
            del vars(instance)[name]


def is_wrapped(method: Any) -> bool:
    """Whether `wrap_method` made this method."""
    return isinstance(method, _WrappedMethod)


def require(owner: Any, *names: str) -> None:
    """Raises a RuntimeError that names the version if a class or object lacks an attribute."""
    cls = owner if isinstance(owner, type) else type(owner)
    for name in names:
        if not hasattr(cls, name) and name not in getattr(owner, "__dict__", ()):
            raise RuntimeError(
                f"shared_vars needs {cls.__name__}.{name}, which {_release_of(cls)} does not have. "
                "Install a release that shared_vars supports, or a newer shared_vars."
            )


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    for cls in mixin.__mro__[:-1]:
        for name, member in vars(cls).items():
            method = member.fget if isinstance(member, property) else member
            overrides = inspect.isfunction(method) and not vars(method).get("added_by_mixin")
            if overrides and not name.startswith("__annotate"):  # Python 3.14 adds that function.
                require(base, name)
    # TensorFlow and Keras show, and sometimes test, the names of these classes.
    return type(base)(base.__name__, (mixin, base), {"__module__": mixin.__module__})


def _release_of(cls: type) -> str:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    name = "Keras" if "keras" in packages else "TensorFlow"
    return f"{name} {sys.modules[name.lower()].__version__}"


class _WrappedMethod:
    """An object and not a closure, so that a deep copy of its owner calls the copy's methods."""

    autograph_info__ = None  # Tells AutoGraph to call it as it is.

    def __init__(self, instance: Any, former: Any, wrapper: Callable[..., Any]) -> None:
        self.__self__, self.__wrapped__, self.wrapper = instance, former, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.__self__, self.__wrapped__, *args, **kwargs)
