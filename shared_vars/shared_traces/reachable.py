"""Finds all that a step can reach, and refuses what may keep state.

The search follows closures, globals, arguments and attributes. It reads all code that it meets,
except that of the libraries that it trusts. It gives up at whatever it cannot judge, such as an
iterator, a lock or a file.
"""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import numbers
import re
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import func_graphs
from shared_vars.shared_traces import code_checks, libraries
from shared_vars.shared_traces.refusal import CannotShare

_VALUES = (
    *(type(None), type(Ellipsis), type(NotImplemented), numbers.Number, str, bytes, range, slice),
    *(enum.Enum, re.Pattern, np.generic, np.dtype, np.ufunc, types.MemberDescriptorType),
    *(tf.Tensor, tf.DType, tf.TensorShape, tf.TypeSpec, tf.distribute.Strategy),
    *(tf.__internal__.CompositeTensor, tf.types.experimental.ConcreteFunction),
    type(tf.distribute.experimental.CommunicationOptions()),
)
# Methods that no library calls during a step. They are read only if the user's code names them.
_OUTSIDE_STEPS = re.compile(
    r"__(init|new|del|post_init|init_subclass|[gs]etstate|reduce|reduce_ex|repr|deepcopy)__"
    r"|__(setattr|delattr|dict|weakref|annotat\w+|dataclass_\w+|orig_bases|parameters)__"
    r"|(get_|from_|build_from_|compile_from_|save|load|reset_|compute_output_|make_)\w*"
    r"|build|quantize|compile|fit|evaluate|predict|summary|export|(train|test|predict)_\w+"
    r"|history|_eval_epoch_iterator|_(in|out)bound_nodes|_tracker|_self_\w+|_abc_impl"
)
# What Keras looks for on a layer or a cell, although `Layer` does not have it.
_ASKED_FOR = frozenset({"get_initial_state", "state_size", "output_size"})
TRAINING = frozenset({"apply", "apply_gradients", "stateless_apply", "train_step"})


class Search:
    """Visits all that a step can reach.

    An object is `exposed` if the user's code can get at it. Otherwise only a library holds it, and
    it matters only if it is code that the library may call.
    """

    def __init__(self) -> None:
        self.names = set(_ASKED_FOR)
        self._seen: dict[tuple[int, bool], Any] = {}
        self._queue: collections.deque[tuple[Any, bool]] = collections.deque()
        self._by_name: dict[str, list[Any]] = collections.defaultdict(list)

    def run(self, roots: Iterable[Any]) -> None:
        self._add(roots, exposed=True)
        while self._queue:
            self._visit(*self._queue.popleft())

    def instances_of(self, keras_class: str) -> list[Any]:
        cls = getattr(sys.modules.get("keras"), keras_class, ())
        return [value for value in self._seen.values() if isinstance(value, cls)]

    def exposed_code(self) -> list[Any]:
        """The classes and functions that the user's code can call."""
        kinds = (type, types.FunctionType)
        return [x for (_, exposed), x in self._seen.items() if exposed and isinstance(x, kinds)]

    def _add(self, values: Iterable[Any], *, exposed: bool) -> None:
        for value in values:
            if (
                type(value) not in (int, float, str, bool)
                and (id(value), exposed) not in self._seen
            ):
                self._seen[id(value), exposed] = value
                self._queue.append((value, exposed))

    def _offer(self, attributes: Mapping[str, Any]) -> None:
        """Exposes each attribute as soon as any of the user's code names it."""
        for name, value in attributes.items():
            keys = [name] if _OUTSIDE_STEPS.fullmatch(name) else [name, code_checks.ANY_ATTRIBUTE]
            for key in keys:
                if key in self.names:
                    self._add([value], exposed=True)
                else:
                    self._by_name[key].append(value)

    def _name(self, names: Iterable[str]) -> None:
        for name in names:
            self.names.add(name)
            self._add(self._by_name.pop(name, ()), exposed=True)

    def _visit(self, value: Any, exposed: bool) -> None:
        if isinstance(value, tf.Variable):
            if exposed and func_graphs.container_of(value) is not value:
                raise CannotShare(f"it uses one particular copy of {value.name}")
        elif isinstance(value, tf.distribute.DistributedValues):
            if exposed:
                raise CannotShare("it uses a distributed value that is not one of its arguments")
        elif isinstance(value, (*_VALUES, np.ndarray)):
            self._visit_class(type(value), constructs=False)  # It may be the user's subclass.
            if isinstance(value, np.ndarray) and value.dtype == object:
                self._add(value.flat, exposed=exposed)
        elif (wrapped := _wrapped_by(value)) is not None:
            # The user's function gets at what is bound to it, whoever holds the binding.
            bound = any(libraries.is_users(libraries.module_of(x)) for x in wrapped[:1])
            self._add(wrapped, exposed=exposed or bound)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, exposed)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value, exposed)
        elif isinstance(value, type):
            if libraries.is_users(value.__module__):
                self._visit_class(value, constructs=exposed)
            elif exposed and not libraries.is_trusted(value.__module__):
                raise CannotShare(f"it uses {value.__module__}.{value.__name__}")
        elif inspect.isbuiltin(value) or isinstance(value, types.MethodWrapperType):
            _check_builtin(value, exposed)
        else:
            self._visit_object(value, exposed)

    def _visit_function(self, fn: types.FunctionType, exposed: bool) -> None:
        module = libraries.module_of(fn)
        if libraries.is_users(module):
            objects, attributes = code_checks.references(fn)
            self._add(objects, exposed=True)
            self._offer(vars(fn))
            self._name(attributes)
        elif libraries.is_trusted(module, fn.__name__):
            self._name(TRAINING & {fn.__name__} if exposed else set())
            self._add([vars(fn).get("__wrapped__")], exposed=exposed)
            cells = map(code_checks.contents, fn.__closure__ or ())
            self._add([*(x for cell in cells for x in cell), *vars(fn).values()], exposed=False)
        elif exposed or libraries.package(module) == "tf_keras":
            raise CannotShare(f"it uses {module}.{fn.__name__}")

    def _visit_module(self, module: types.ModuleType, exposed: bool) -> None:
        name = module.__name__
        if exposed and libraries.is_users(name):
            self._offer(vars(module))
        elif exposed and not libraries.is_framework(name):
            raise CannotShare(f"it passes the module {name} around")

    def _visit_class(self, cls: type, *, constructs: bool) -> None:
        own = [base for base in cls.__mro__ if libraries.is_users(base.__module__)]
        if not own:
            return
        inherited = {name for base in cls.__mro__ if base not in own for name in vars(base)}
        for base in own:
            self._offer(vars(base))
            for name, member in vars(base).items():
                called = name in inherited or name.startswith("__")
                makes = constructs and name in ("__init__", "__new__", "__post_init__")
                if makes or (called and not _OUTSIDE_STEPS.fullmatch(name)):
                    self._add([member], exposed=False)

    def _visit_object(self, value: Any, exposed: bool) -> None:
        cls = type(value)
        is_container = isinstance(value, (Mapping, list, tuple, set, frozenset, collections.deque))
        foreign = [x for x in cls.__mro__[:-1] if not libraries.is_users(x.__module__)]
        unknown = [x for x in foreign if not (is_container or _is_plain(x))]
        is_code = callable(value) and not all(libraries.is_trusted(x.__module__) for x in unknown)
        if unknown and (exposed or is_code):
            raise CannotShare(f"it uses a {unknown[0].__module__}.{unknown[0].__name__}")
        if exposed and isinstance(value, (tf.GradientTape, tf.TensorArray, tf.Graph)):
            raise CannotShare(f"it uses a {cls.__name__} from outside the step")
        self._visit_class(cls, constructs=False)
        if is_container:
            items = [*value.keys(), *value.values()] if isinstance(value, Mapping) else value
            self._add([*items, getattr(value, "default_factory", None)], exposed=exposed)
        of_tensorflow = libraries.package(cls.__module__) == "tensorflow"
        if unknown or (of_tensorflow and not (isinstance(value, tf.Module) or callable(value))):
            return
        slots = (x for base in cls.__mro__ for x in vars(base).get("__slots__", ()))
        state = {x: getattr(value, x, None) for x in slots} | getattr(value, "__dict__", {})
        if libraries.package(cls.__module__) != "shared_vars":
            self._offer(state)
        if foreign:
            held = (x for name, x in state.items() if not _OUTSIDE_STEPS.fullmatch(name))
            self._add(held, exposed=False)


def _is_plain(cls: type) -> bool:
    """Whether a library's class keeps its objects' state where the search can see it."""
    module = cls.__module__
    harmless = module in ("abc", "typing") or cls is types.SimpleNamespace
    return harmless or libraries.is_framework(module)


def _wrapped_by(value: Any) -> list[Any] | None:
    """What one of the usual wrappers calls, or None for any other object."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, tf.__internal__.function.Function):
        return [value.python_function]
    if type(value).__module__.startswith("numpy") and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if type(value).__name__ in ("_tuplegetter", "getset_descriptor"):
        return []
    return None


def _check_builtin(fn: Any, exposed: bool) -> None:
    owner = fn.__self__
    if owner is None or isinstance(owner, (types.ModuleType, type)):
        module = libraries.module_of(fn) or libraries.module_of(owner)
        if libraries.is_trusted(module, fn.__name__) or not exposed:
            return
    elif isinstance(owner, _VALUES) or type(owner).__name__ == "PyCapsule":
        return
    raise CannotShare(f"it calls {fn.__qualname__}")
