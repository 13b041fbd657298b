# ruff: noqa: SLF001
"""Runs or traces code as it would run with no strategy, though its variables are mirrored."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf.internals import (
    distribute_lib,
    func_graph,
    function_context,
    lift_to_graph,
    record,
    resource_variable_ops,
)
from shared_vars.variables import scopes

stop_recording = record.stop_recording
UnliftableError = lift_to_graph.UnliftableError


class _TracedApart:
    """The strategy that a nested tf.function sees when it looks for a trace to use again.

    A trace made for one device uses only the variables' first copies, so no other caller may get
    it. This answer adds the current device to the trace's key, and only here is there no device.
    """

    extended = types.SimpleNamespace(_retrace_functions_for_each_device=True)


class OneDevice:
    """What TensorFlow finds on its stack of strategies while the code runs.

    Attributes:
        real_strategy: The strategy whose variables the code uses.
        is_traced: Whether the code is being traced. It then uses each variable's first copy.
        variables_made: How many variables it has made.
        first_copies_used: By id, the mirrored variables whose first copy a raw op may have changed
            with no partitioner to repeat that, as tf_keras's legacy optimizers do in an eager step.
    """

    cross_replica_context = None

    def __init__(self, strategy: Any) -> None:
        self.real_strategy = strategy
        self.is_traced = False
        self.variables_made = 0
        self.first_copies_used: dict[int, Any] = {}

    @property
    def strategy(self) -> Any:
        caller = sys._getframe(1)
        if self.is_traced and caller.f_code is function_context.make_function_context.__code__:
            return _TracedApart
        return distribute_lib._get_default_strategy()

    @property
    def replica_context(self) -> Any:
        return distribute_lib._get_default_replica_context()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """No strategy seems to be current here, but new variables belong to the real one."""
        with _mode(self), tf.variable_creator_scope(self.create_variable):
            try:
                yield
            finally:
                while self.first_copies_used:
                    _, variable = self.first_copies_used.popitem()
                    if variable.synchronization != tf.VariableSynchronization.ON_READ:
                        variable.assign(variable.values[0].read_value())

    def trace(self, name: str, fn: Callable[..., Any], specs: Sequence[Any]) -> Any:
        """The FuncGraph of `fn`. Its inputs are the arguments' tensors, and then its captures."""

        def body(*args: Any) -> Any:
            with self.scope(), distribute_lib.UpdateContext(0):
                return tf.nest.map_structure(read, fn(*args))

        self.is_traced = True
        with tf.device(None):
            return func_graph.func_graph_from_py_func(name, body, None, None, signature=list(specs))

    def create_variable(self, next_creator: Any, **arguments: Any) -> Any:
        """Makes a variable of the real strategy's, at once, even in a trace."""
        self.variables_made += current() is self
        value = arguments["initial_value"]
        if callable(value) and self.is_traced:
            value = value()
        if tf.is_symbolic_tensor(value):
            value = _evaluated(value)
        arguments.update(initial_value=value, distribute_strategy=self.real_strategy)
        with tf.init_scope(), across_replicas(self.real_strategy):
            return self.real_strategy.extended._create_variable(
                resource_variable_ops.default_variable_creator_v2, **arguments
            )


def read(value: Any) -> Any:
    """A variable among a function's results stands for its value."""
    is_variable = isinstance(value, (tf.Variable, tf.distribute.DistributedValues))
    return tf.convert_to_tensor(value) if is_variable else value


def _evaluated(tensor: Any) -> Any:
    """The value of a traced tensor that does not depend on the function's arguments."""
    known = tf.get_static_value(tensor)
    with tf.init_scope():
        if known is not None:
            return tf.constant(known, tensor.dtype)

        def copy() -> Any:
            return lift_to_graph.lift_to_graph([tensor], tf.compat.v1.get_default_graph())[tensor]

        return tf.function(copy, autograph=False)()


class _Across(distribute_lib._CrossReplicaThreadMode):
    """Hides any `OneDevice` below it."""


@contextlib.contextmanager
def _mode(mode: Any) -> Iterator[None]:
    distribute_lib._push_per_thread_mode(mode)
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


@contextlib.contextmanager
def across_replicas(strategy: Any) -> Iterator[None]:
    """The strategy is current here, and variables stand for all their copies."""
    with _mode(_Across(strategy)), distribute_lib.UpdateContext(None):
        yield


def current() -> OneDevice | None:
    """The mode of the code that is running, also inside a scope that TensorFlow has opened."""
    for mode in reversed(tf.compat.v1.get_default_graph()._distribution_strategy_stack):
        if isinstance(mode, (OneDevice, _Across)):
            return mode if isinstance(mode, OneDevice) else None
    return None


def note_variables_made() -> None:
    """For code that steps out of the running mode to make variables."""
    mode = current()
    if mode is not None:
        mode.variables_made += 1


def current_or_hidden() -> bool:
    """Whether code that is written for one device is running, or making a variable."""
    stack = tf.compat.v1.get_default_graph()._distribution_strategy_stack
    return any(isinstance(mode, OneDevice) for mode in stack)


def is_tracing(strategy: Any) -> bool:
    """Whether a function of this strategy's is being traced for one device."""
    mode = current()
    return mode is not None and mode.is_traced and scopes.are_alike(mode.real_strategy, strategy)


def strategy_for_caller(strategy: Any) -> Any:
    """For a variable's `_distribute_strategy` property, given the strategy that made it."""
    frame: Any = sys._getframe(2)
    frame = frame.f_back if frame.f_code.co_name == "__getattr__" else frame
    is_checked = frame.f_code.co_name == "variable_created_in_scope"
    if is_checked and not tf.distribute.has_strategy() and current() is not None:
        return None  # In a step, tf_keras's optimizers want it to be the default strategy's.
    return strategy and scopes.in_charge(strategy)


def scope_unless_in_one(strategy: Any) -> contextlib.AbstractContextManager[Any]:
    """The strategy's scope, for code that runs outside every scope and every step."""
    is_in_one = tf.distribute.has_strategy() or current() is not None
    return contextlib.nullcontext() if is_in_one else strategy.scope()


def captures(graph: Any) -> list[Any]:
    """What a traced graph's inputs after its arguments stand for, as the current graph has it."""
    caller, late = tf.compat.v1.get_default_graph(), []
    for closure, inner in zip(graph.deferred_external_captures, graph.deferred_internal_captures):
        spec = tf.nest.map_structure(tf.type_spec_from_value, inner)
        late.append(caller.capture_call_time_value(closure, spec))
    return [*graph.external_captures, *tf.nest.flatten(late, expand_composites=True)]


def results(graph: Any, tensors: Sequence[Any]) -> Any:
    """What a traced function returned, with `tensors` in place of the graph's outputs."""
    given = iter(tensors)
    leaves = func_graph.flatten(graph.structured_outputs)
    flat = [None if x is None else next(given) for x in leaves]
    return func_graph.pack_sequence_as(graph.structured_outputs, flat)
