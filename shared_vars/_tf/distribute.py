"""The hooks through which a strategy wraps its replica functions and creates variables."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import values_util

from shared_vars._tf import autograph
from shared_vars._tf.classes import mix_in

ReplicaScope = Callable[[int], contextlib.AbstractContextManager[Any]]
RunScope = Callable[[], contextlib.AbstractContextManager[ReplicaScope]]


def wrap_replicas(extended: Any, run_scope: RunScope) -> None:
    """Opens `run_scope` around each `run`, and the scope that it yields inside each replica.

    Args:
        extended: The strategy's `extended`, which must run each replica as Python code.
        run_scope: Yields a function from a replica's local index to a context manager.
    """
    mix_in(extended, _WrappedReplicas)
    extended._run_scope = run_scope
    extended._traced_runs = _TracedRuns()


def owner(handle: Any) -> Any:
    """The strategy in whose scope a variable was made, if any, given the variable's handle."""
    variable = getattr(handle, "_parent_trackable", lambda: None)()
    return getattr(variable, "_distribute_strategy", None)


class _TracedRuns(weakref.WeakKeyDictionary[Any, Any]):
    """From a tf.function given to `run`, to the one that runs it in every replica."""

    def __deepcopy__(self, memo: dict[int, Any]) -> _TracedRuns:
        return _TracedRuns()  # A copied strategy traces its own.


class _WrappedReplicas:
    """For a StrategyExtended."""

    _run_scope: RunScope
    _traced_runs: _TracedRuns
    worker_devices: tuple[str, ...]

    def _call_for_each_replica(self, fn: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(fn, tf.__internal__.function.Function) and not self._compiled_apart(fn):
            return self._traced_run(fn)(*(args or ()), **(kwargs or {}))
        if not tf.executing_eagerly():
            fn = autograph.converted(fn)
        with self._run_scope() as replica_scope:

            @autograph.unconverted
            def replica(*args: Any, **kwargs: Any) -> Any:
                with replica_scope(values_util.get_current_replica_id_as_int()):
                    return fn(*args, **kwargs)

            return super()._call_for_each_replica(replica, args, kwargs)  # type: ignore[misc]

    def _create_variable(self, next_creator: Any, **kwargs: Any) -> Any:
        variable = super()._create_variable(next_creator, **kwargs)  # type: ignore[misc]
        if tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions():
            _leave_global_collections(variable)
        return variable

    def _compiled_apart(self, fn: Any) -> bool:
        """On GPUs, XLA compiles one function per replica, with the collectives inside."""
        types = {tf.DeviceSpec.from_string(device).device_type for device in self.worker_devices}
        return bool(fn._jit_compile) and types == {"GPU"}

    def _traced_run(self, fn: Any) -> Any:
        """A tf.function like `fn` that holds all replicas, since `merge_call` needs one graph.

        TensorFlow's own would bypass this class, and keep `fn` and the strategy alive for good.
        """
        if fn not in self._traced_runs:
            weak_fn = weakref.ref(fn)

            @autograph.unconverted
            def run(*args: Any, **kwargs: Any) -> Any:
                original: Any = weak_fn()
                return self._call_for_each_replica(original.python_function, args, kwargs)

            self._traced_runs.setdefault(fn, fn._clone(run))
        return self._traced_runs[fn]


def _leave_global_collections(variable: Any) -> None:
    """A variable mirrored during a trace lands in TF1's collections, which would never free it."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graph = graph.outer_graph
    keys = tf.compat.v1.GraphKeys
    for key in (keys.GLOBAL_VARIABLES, keys.TRAINABLE_VARIABLES):
        collection = graph.get_collection_ref(key)
        if collection and collection[-1] is variable:
            collection.pop()
