"""All that our strategies override in TensorFlow's. Each method hands over to a feature."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distribute
from shared_vars._tf.classes import added, mix_in
from shared_vars.sharing.runs import RunSharing
from shared_vars.strategies import collectives, input, tracing
from shared_vars.strategies.settings import Settings
from shared_vars.training import adoption, steps


def install(extended: Any, settings: Settings) -> None:
    """Puts the overrides on a strategy's `extended`, which must run each replica as Python code."""
    mix_in(extended, _AnyStrategy)
    extended.shared_vars_settings = settings
    extended.shared_vars_sharing = RunSharing()
    extended._traced_runs = _TracedRuns()


class _AnyStrategy:
    """For a StrategyExtended."""

    def _call_for_each_replica(self: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = args or (), kwargs or {}
        if isinstance(fn, tf.__internal__.function.Function) and not self._compiled_apart(fn):
            return self._traced_run(fn)(*args, **kwargs)
        strategy = self._container_strategy()
        replicate = functools.partial(tracing.run, strategy, self._run_each_replica)
        return steps.run(strategy, replicate, fn, args, kwargs)

    def _create_variable(self: Any, next_creator: Any, **kwargs: Any) -> Any:
        adoption.meet_builders(self._container_strategy())
        variable = super()._create_variable(next_creator, **kwargs)  # type: ignore[misc]
        if tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions():
            distribute.leave_global_collections(variable)
        return variable

    def _experimental_distribute_dataset(self: Any, dataset: Any, options: Any) -> Any:
        stock = super()._experimental_distribute_dataset  # type: ignore[misc]
        return input.distribute_dataset(self._container_strategy(), stock, dataset, options)

    def _distribute_datasets_from_function(self: Any, dataset_fn: Any, options: Any) -> Any:
        stock = super()._distribute_datasets_from_function  # type: ignore[misc]
        return input.datasets_from_function(self._container_strategy(), stock, dataset_fn, options)

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        stock = super()._reduce_to  # type: ignore[misc]
        return collectives.reduce_to(self, stock, reduce_op, value, destinations, options)

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> Any:
        stock = super()._batch_reduce_to  # type: ignore[misc]
        return collectives.batch_reduce_to(self, stock, reduce_op, pairs, options)

    @added
    def _run_each_replica(self: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        """TensorFlow's way to run a step, in a thread for each replica, with our sharing."""
        if not tf.executing_eagerly():
            fn = autograph.converted(fn)
        with self.shared_vars_sharing.run() as replica_scope:

            @autograph.unconverted
            def replica(*args: Any, **kwargs: Any) -> Any:
                with replica_scope(distribute.replica_index()):
                    return fn(*args, **kwargs)

            return super()._call_for_each_replica(replica, args, kwargs)  # type: ignore[misc]

    @added
    def _compiled_apart(self: Any, fn: Any) -> bool:
        """On GPUs, XLA compiles one function per replica, with the collectives inside."""
        types = {tf.DeviceSpec.from_string(device).device_type for device in self.worker_devices}
        return bool(fn._jit_compile) and types == {"GPU"}

    @added
    def _traced_run(self: Any, fn: Any) -> Any:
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


class _TracedRuns(weakref.WeakKeyDictionary[Any, Any]):
    """From a tf.function given to `run`, to the one that runs it in every replica."""

    def __deepcopy__(self, memo: dict[int, Any]) -> _TracedRuns:
        return _TracedRuns()  # A copied strategy traces its own.
