"""All that we override in a tf.function and its traces. With merge="off", nothing is.

A trace itself stays as it is: gradients, XLA, exports and callers' control dependencies all need
it. Only an eager call that no tape records goes to the merged call.
"""

from __future__ import annotations

import copy
import functools
import operator
import threading
from typing import Any, ClassVar

import tensorflow as tf

from shared_vars._tf import functions, runtime
from shared_vars._tf.classes import mix_in
from shared_vars.functions import dispatch
from shared_vars.functions.merged_call import MergedCall, Planner, op_with_state
from shared_vars.rewrite import Mode

_BUILDING = threading.RLock()


def install(fn: Any, planner: Planner) -> Any:
    """Sets the mode of a concrete function, or of a tf.function's future traces. Returns `fn`."""
    fn.__class__ = _tensorflows_class(fn)
    if functions.is_concrete(fn):
        fn._planner, fn._merged_call = planner, []
        if planner.merge != "off":
            mix_in(fn, _Trace)
            if fn.function_type is not None:
                mix_in(fn.function_type, _HashedOnce)
    elif planner.merge == "off":
        fn._name = _NameOfUnmerged(fn._name)
        functions.forget_traces(fn, functions.FunctionCache())
    else:
        fn._name = str(fn._name)
        mix_in(fn, _function_mixin(planner))
        functions.forget_traces(fn, _Cache(planner))
    return fn


def copy_of(fn: Any, merge: Mode) -> Any:
    """A tf.function or a concrete function in another mode. `fn` is not changed."""
    if isinstance(fn, _Trace) and merge != "off" and op_with_state(fn.function_def):
        return copy.copy(fn)  # The two share one merged call, and so one stream of random numbers.
    return install(copy.copy(fn), Planner(merge, beside_original=functions.is_concrete(fn)))


def planner_of(concrete: Any) -> Planner | None:
    """A concrete function's planner, if it was given a mode."""
    if hasattr(concrete, "_planner"):
        return concrete._planner
    return Planner("off") if isinstance(concrete.graph.name, _NameOfUnmerged) else None


class _NameOfUnmerged(str):
    """The name of a tf.function with merge="off", by which a strategy knows to leave it alone.

    TensorFlow hands the name on to bound methods, clones and traces, so it marks them all without
    an override.
    """


class _Trace:
    """Mixed into a ConcreteFunction: sends its eager calls to the merged call."""

    function_def: Any
    _planner: Planner
    _captured_inputs: list[Any]
    _merged_call: list[MergedCall | None]  # Empty until the first call that could use one.

    @property
    def captured_inputs(self) -> list[Any]:
        # TensorFlow flattens them all, which takes ten times as long as flattening the last few.
        captures = self._captured_inputs
        plain = operator.countOf(map(type, captures), functions.EagerTensor)
        if plain == len(captures):
            return list(captures)
        if not any(map(functions.is_eager_tensor, captures[plain:])):
            late = [x() if callable(x) else x for x in captures[plain:]]
            return captures[:plain] + tf.nest.flatten(late, expand_composites=True)
        return super().captured_inputs  # type: ignore[misc]

    def _call_flat(self, tensor_inputs: Any, captured_inputs: Any) -> Any:
        # The merged call takes every call for which TensorFlow would run the trace as it is, even
        # under a tape. If the two shared those calls, a seeded op would have a stream in each.
        if runtime.runs_at_once() or _runs_unrecorded(self, tensor_inputs, captured_inputs):
            if not self._merged_call:
                with _BUILDING:
                    if not self._merged_call:
                        self._merged_call.append(self._planner.merged_call(self))
            merged = self._merged_call[0]
            if merged is not None and merged.can_run(tensor_inputs, captured_inputs):
                return merged(tensor_inputs, captured_inputs)
        return super()._call_flat(tensor_inputs, captured_inputs)  # type: ignore[misc]


def _runs_unrecorded(concrete: Any, inputs: Any, captures: Any) -> bool:
    return (
        tf.executing_eagerly()
        and all(map(functions.is_eager_tensor, captures))
        and not functions.would_be_recorded(concrete, [*inputs, *captures])
    )


class _HashedOnce:
    """Mixed into a FunctionType: caches its hash, which covers every capture, for every call."""

    _hash: int

    def __hash__(self) -> int:
        if "_hash" not in self.__dict__:
            self._hash = super().__hash__()
        return self._hash


class _Function:
    """Mixed into a tf.function. The class holds the planner, as bound methods get only that."""

    _planner: ClassVar[Planner]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._function_cache = _Cache(self._planner)

    @functions.filter_traceback
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = None if kwargs or self._run_functions_eagerly else dispatch.call_type(args)
        concrete = self._function_cache.shortcuts.get(key)
        if concrete is not None:
            functions.count_call_without_tracing(self)
            return concrete._call_flat(list(args), concrete.captured_inputs)
        result = super().__call__(*args, **kwargs)  # type: ignore[misc]
        if key is not None:
            dispatch.remember(self._function_cache.shortcuts, key, self, args)
        return result

    def _clone(self, python_function: Any) -> Any:
        return install(super()._clone(python_function), self._planner)  # type: ignore[misc]

    def __reduce__(self: Any) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and this object's class is made at run time.
        return _blank, (_tensorflows_class(self), self._planner), self.__getstate__()


class _Cache(functions.FunctionCache):
    """A tf.function's traces. `shortcuts` maps a call's type to one, until the next is added."""

    def __init__(self, planner: Planner) -> None:
        super().__init__()
        self._planner = planner
        self.shortcuts: dict[object, Any] = {}

    def add(self, fn: Any, *args: Any, **kwargs: Any) -> None:
        super().add(install(fn, self._planner), *args, **kwargs)
        self.shortcuts = {}


@functools.cache
def _function_mixin(planner: Planner) -> type:
    return type("Function", (_Function,), {"_planner": planner})


def _tensorflows_class(fn: Any) -> type:
    return next(cls for cls in type(fn).__mro__ if not issubclass(cls, (_Function, _Trace)))


def _blank(cls: type, planner: Planner) -> Any:
    """An empty function for pickle to fill in. Stored pickles refer to it by this name."""
    fn: Any = object.__new__(cls)
    mix_in(fn, _function_mixin(planner))
    return fn
