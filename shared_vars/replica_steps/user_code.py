"""Looks through a step's Python code for the Keras objects that it uses."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_owners

_FRAMEWORKS = {"keras", "tf_keras", "tensorflow", "sonnet", "numpy", "shared_vars", "builtins"}
_FRAMEWORKS |= set(getattr(sys, "stdlib_module_names", ()))
_SCALING = re.compile(r"(?i)replicas|compute_average_loss|scale_regularization_loss|all_reduce")
_KERAS_OBJECTS = (
    keras.Layer,
    keras.Loss,
    keras.Metric,
    keras.Optimizer,
    keras.random.SeedGenerator,
)
_LONGEST_CONTAINER = 256  # Longer lists and dicts hold data, and would slow each eager step.


@dataclasses.dataclass
class Reach:
    """What some code can reach by the names in it.

    Attributes:
        objects: The Keras objects among that.
        scales_itself: Whether the code scales for the number of replicas, judging by those names.
    """

    objects: list[Any] = dataclasses.field(default_factory=list)
    scales_itself: bool = False


def is_users(thing: Any) -> bool:
    """Whether a function, method or class was written outside the frameworks."""
    module = getattr(keras_owners.python_function(thing), "__module__", None) or ""
    return module.partition(".")[0] not in _FRAMEWORKS


def reach(fn: Any, arguments: Iterable[Any] = ()) -> Reach:
    """Follows the globals, closures, attributes and helper functions that `fn` names."""
    found = Reach()
    seen: dict[Any, Any] = {}
    stack: list[tuple[Any, frozenset[str]]] = [(fn, frozenset())]
    stack += [(x, _names_in(fn)) for x in arguments]
    while stack:
        thing, names = stack.pop()
        key = (thing if inspect.ismethod(thing) else id(thing), names)  # Methods are made afresh.
        if key in seen:
            continue
        seen[key] = thing
        if isinstance(thing, _KERAS_OBJECTS):
            found.objects.append(thing)
        if isinstance(thing, functools.partial):
            inner = _names_in(thing.func)
            stack += [(x, inner) for x in (thing.func, *thing.args, *thing.keywords.values())]
        elif inspect.isroutine(thing) or isinstance(thing, tf.__internal__.function.Function):
            function = keras_owners.python_function(thing)
            inner = _names_in(function)
            if inner:
                found.scales_itself |= any(map(_SCALING.search, inner))
                stack += [(x, inner) for x in _variables(function, inner)]
            stack.append((keras_owners.instance_of(thing), inner))
        else:
            stack += [(x, names) for x in _contents(thing, names)]
    return found


def _names_in(fn: Any) -> frozenset[str]:
    function = keras_owners.python_function(fn)
    is_own = inspect.isfunction(function) and is_users(function)
    return _names(function.__code__) if is_own else frozenset()


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> frozenset[str]:
    nested = [_names(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return frozenset(code.co_names).union(code.co_freevars, code.co_varnames, *nested)


def _variables(function: Any, names: frozenset[str]) -> Iterator[Any]:
    yield from (function.__globals__[name] for name in names if name in function.__globals__)
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not yet assigned.
            yield cell.cell_contents


def _contents(thing: Any, names: frozenset[str]) -> Iterable[Any]:
    """The items of a container, or those attributes and methods of an object that are named."""
    if isinstance(thing, (list, tuple, dict)):
        items = thing.values() if isinstance(thing, dict) else thing
        return items if len(thing) <= _LONGEST_CONTAINER else ()
    if isinstance(thing, types.ModuleType):
        if thing.__name__.partition(".")[0] in _FRAMEWORKS:
            return ()
    elif isinstance(thing, type) or not (isinstance(thing, keras.Layer) or is_users(type(thing))):
        return ()
    attributes = getattr(thing, "__dict__", {})
    contents = [attributes[name] for name in names if name in attributes]
    for name in names if isinstance(thing, _KERAS_OBJECTS) else names | {"__call__"}:
        method = getattr(type(thing), name, None)
        if callable(method) and not isinstance(method, type) and is_users(method):
            contents.append(types.MethodType(keras_owners.python_function(method), thing))
    return contents
