"""Lets a traced function run a twin of itself when it is called eagerly at top level.

The trace stays as it is: gradients, XLA, exports and callers' control dependencies all need it.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Protocol

import tensorflow as tf
from tensorflow.core.function.capture import capture_container
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python.eager.polymorphic_function import concrete_function, transform
from tensorflow.python.framework import ops

from shared_vars._tf import runtime
from shared_vars._tf.classes import mix_in
from shared_vars._tf.dispatch import Shortcuts

_BUILDING = threading.RLock()


class Planner(Protocol):
    """Makes a concrete function's twin, or returns None to leave it as it is."""

    def __hash__(self) -> int: ...

    def twin(self, concrete: Any) -> Twin | None: ...


def missing_hook() -> str | None:
    """The first thing that this module needs and this TensorFlow lacks."""
    concrete = concrete_function.ConcreteFunction
    needs = [
        (transform, "CONCRETE_FUNCTION_CALLBACKS"),
        (concrete, "_call_flat"),
        (concrete, "inference_fn"),
        (ops.EagerTensor, "_summarize_value"),
    ]
    return next((f"{owner.__name__}.{x}" for owner, x in needs if not hasattr(owner, x)), None)


def on_every_trace(callback: Callable[[Any], None]) -> None:
    """Shows `callback` every concrete function traced from now on."""
    transform.CONCRETE_FUNCTION_CALLBACKS.append(callback)


def fixed_captures(concrete: Any) -> dict[int, Any]:
    """The captures that are the same on every call, by their index among the arguments."""
    fixed = [capture for capture in concrete._captured_inputs if not callable(capture)]
    late = tf.nest.flatten(concrete.graph.deferred_internal_captures, expand_composites=True)
    first = len(concrete.graph.inputs) - len(fixed) - len(late)
    leading = itertools.takewhile(lambda x: not callable(x), concrete._captured_inputs)
    return dict(enumerate(leading, first))


def is_eager_tensor(value: Any) -> bool:
    return isinstance(value, ops.EagerTensor)


class Twin:
    """Runs `function_def` in place of a concrete function, without the arguments in `dropped`."""

    def __init__(
        self,
        concrete: Any,
        function_def: Any,
        callees: Sequence[Any],
        dropped: Collection[int],
        *,
        compiled: bool,
    ) -> None:
        like = concrete.inference_fn
        nested = [runtime.Registered(callee, like) for callee in callees]
        self._function = runtime.Registered(function_def, like, nested)
        if compiled:
            self._function.skip_grappler()
        captures = fixed_captures(concrete)
        self._explicit = min(captures, default=None)
        self._captures = list(captures.values())
        self._passed = [i for i, at in enumerate(captures) if at not in dropped]

    def fits(self, inputs: Sequence[Any], captures: Sequence[Any]) -> bool:
        """A caller may swap a function's captures; the twin knows only those it was made for."""
        return self._explicit in (None, len(inputs)) and all(
            map(operator.is_, captures, self._captures)
        )

    def __call__(self, inputs: Sequence[Any], captures: Sequence[Any]) -> Any:
        passed = [captures[i] for i in self._passed]
        return self._function.run([*inputs, *passed, *captures[len(self._captures) :]])


class _Twinned:
    """For a ConcreteFunction."""

    _planner: Planner
    _captured_inputs: list[Any]
    _twins: list[Twin | None]  # Empty until the first call that could use one.

    @property
    def captured_inputs(self) -> list[Any]:
        if set(map(type, self._captured_inputs)) == {ops.EagerTensor}:
            return list(self._captured_inputs)  # Flattening these would take ten times as long.
        return super().captured_inputs  # type: ignore[misc]

    def _call_flat(self, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if runtime.runs_at_once():
            if not self._twins:
                with _BUILDING:
                    self._twins = self._twins or [self._planner.twin(self)]
            twin = self._twins[0]
            if twin is not None and twin.fits(tensor_inputs, captured_inputs):
                return twin(tensor_inputs, captured_inputs)
        return super()._call_flat(tensor_inputs, captured_inputs)  # type: ignore[misc]


class _HashedOnce:
    """For a FunctionType, whose hash covers every capture and is taken on every call."""

    _hash: int

    def __hash__(self) -> int:
        if "_hash" not in self.__dict__:
            self._hash = super().__hash__()
        return self._hash


class _Hooked(Shortcuts):
    """For a tf.function. The planner is on the class, which is all that a bound method inherits."""

    _planner: ClassVar[Planner]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._function_cache = _Cache(self._planner)

    def _clone(self, python_function: Any) -> Any:
        return attach(super()._clone(python_function), self._planner)  # type: ignore[misc]

    def __reduce__(self: Any) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and this object's class is made at run time.
        return _blank, (_unhooked(self), self._planner), self.__getstate__()


@functools.cache
def _hooked(planner: Planner) -> type:
    return type("Hooked", (_Hooked,), {"_planner": planner})


def _unhooked(fn: Any) -> type:
    return next(cls for cls in type(fn).__mro__ if not issubclass(cls, Shortcuts))


def _blank(cls: type, planner: Planner) -> Any:
    fn: Any = object.__new__(cls)
    mix_in(fn, _hooked(planner))
    return fn


class _Cache(function_cache.FunctionCache):
    def __init__(self, planner: Planner) -> None:
        super().__init__()
        self._planner = planner
        self.shortcuts: dict[object, Any] = {}

    def add(self, fn: Any, *args: Any, **kwargs: Any) -> None:
        super().add(attach(fn, self._planner), *args, **kwargs)
        self.shortcuts = {}


def is_concrete(fn: Any) -> bool:
    return isinstance(fn, tf.types.experimental.ConcreteFunction)


def is_polymorphic(fn: Any) -> bool:
    return isinstance(fn, tf.__internal__.function.Function)


def planner_of(fn: Any) -> Any:
    return fn._planner if isinstance(fn, (_Twinned, _Hooked)) else None


def attach(fn: Any, planner: Planner) -> Any:
    """Gives a concrete function, or every future trace of a tf.function, a twin. Returns `fn`."""
    if is_concrete(fn):
        mix_in(fn, _Twinned)
        fn._planner, fn._twins = planner, []
        if fn.function_type is not None:
            mix_in(fn.function_type, _HashedOnce)
        return fn
    fn.__class__ = _unhooked(fn)
    mix_in(fn, _hooked(planner))
    fn._function_cache = _Cache(planner)
    fn._function_captures = capture_container.FunctionCaptures()
    fn._created_variables = fn._variable_creation_config = fn._no_variable_creation_config = None
    return fn


def attached_copy(fn: Any, planner: Planner) -> Any:
    """As `attach`, but leaves `fn` alone."""
    return attach(copy.copy(fn), planner)


def options_of(fn: Any) -> dict[str, Any]:
    """The arguments with which `tf.function` made `fn`."""
    return {
        "input_signature": fn.input_signature,
        "autograph": fn._autograph,
        "jit_compile": fn._jit_compile,
        "reduce_retracing": fn._reduce_retracing,
        "experimental_autograph_options": fn._experimental_autograph_options,
        "experimental_attributes": fn._attributes,
    }
