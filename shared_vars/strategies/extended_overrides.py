"""All that our strategies override in TensorFlow's. Each method hands over to a feature."""
# ruff: noqa: SLF001

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shared_vars import collectives, input, keras_steps
from shared_vars._tf import autograph, distribute, func_graphs, keras_owners, keras_trainer
from shared_vars._tf.classes import added, mix_in, wrap_method
from shared_vars.collectives import nested
from shared_vars.reports import tracing_report
from shared_vars.settings import Settings, settings_of
from shared_vars.sharing.runs import RunSharing
from shared_vars.strategies import compiling
from shared_vars.strategies.traced_runs import TracedRuns
from shared_vars.variables import (
    mirrored_variables,
    nested_uses,
    one_device,
    replica_writes,
    scopes,
    sharding,
    variable_copies,
)
from shared_vars.variables.variable_copies import as_destination, read_on_each_device
from shared_vars.variables.virtual import VirtualVariable


def install(extended: Any, settings: Settings) -> None:
    """Puts the overrides on a strategy's `extended`, which must run each replica as Python code."""
    mix_in(extended, _AnyStrategy)
    if distribute.collective_ops(extended) is not None:
        mix_in(extended, _MirroredStrategy)
        distribute.watch_traces(_on_trace)
    elif settings.shard:
        raise ValueError("shard=True needs a strategy that mirrors its variables.")
    extended._settings = settings
    extended._sharing = RunSharing()
    extended._traced_runs = TracedRuns()


class _AnyStrategy:
    """For a StrategyExtended."""

    def _scope(self, strategy: Any) -> Any:
        scope = super()._scope(strategy)  # type: ignore[misc]
        mix_in(scope, scopes.ForgivingScope)
        return scope

    def _call_for_each_replica(self: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        strategy = self._container_strategy()
        return keras_steps.run(strategy, fn, args or (), kwargs or {}, self._call_on_replicas)

    @added
    def _call_on_replicas(self: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        is_traced = isinstance(fn, tf.__internal__.function.Function)
        if is_traced and not self._is_compiled_per_replica(fn):
            return self._traced_runs.call(self._call_on_replicas, fn, args, kwargs)
        strategy = self._container_strategy()
        if not tf.executing_eagerly():
            _report_run(strategy, fn)
        has_several = distribute.replica_count(strategy) > 1
        if has_several and self._settings.like_one_device and keras_owners.is_imported():
            from shared_vars import replica_steps  # This imports Keras.

            fn = replica_steps.for_replica(fn)
        result = self._run_each_replica(fn, args, kwargs)
        replica_writes.commit_all(strategy)
        return result

    def _create_variable(self: Any, next_creator: Any, **kwargs: Any) -> Any:
        if (mode := one_device.current()) is not None:  # The step has opened the strategy's scope.
            return mode.create_variable(next_creator, **kwargs)
        if one_device.current_or_hidden() and keras_trainer.is_making_global_seed():
            # It outlives the strategy, and serves code that runs under another or none.
            return next_creator(**{**kwargs, "distribute_strategy": None})
        _adopt_builders(self._container_strategy())
        compiling.take_legacy_model(self._container_strategy(), kwargs)
        beside = variable_copies.unwrapped(kwargs.pop("colocate_with", None))
        if variable_copies.is_from_outside(self._container_strategy(), beside):
            with tf.device(beside.device):
                return next_creator(**{**kwargs, "distribute_strategy": None})
        if beside is not None:
            kwargs["colocate_with"] = beside
        create = functools.partial(super()._create_variable, next_creator)  # type: ignore[misc]
        if self._settings.shard:
            create = functools.partial(sharding.create, self._container_strategy(), create)
        variable = create(**kwargs)
        if isinstance(self, _MirroredStrategy):
            func_graphs.link_handles(variable)
            mirrored_variables.specialize(variable)
            if nested.is_assigned_from_first_replica(variable):
                mix_in(variable, _FirstReplicaVariable)
        if tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions():
            distribute.leave_global_collections(variable)
        return variable

    def _experimental_distribute_dataset(self: Any, dataset: Any, options: Any) -> Any:
        stock = super()._experimental_distribute_dataset  # type: ignore[misc]
        return input.distribute_dataset(
            self._container_strategy(), stock, dataset, options, keras_steps.start_reading
        )

    def _distribute_datasets_from_function(self: Any, dataset_fn: Any, options: Any) -> Any:
        stock = super()._distribute_datasets_from_function  # type: ignore[misc]
        return input.datasets_from_function(
            self._container_strategy(), stock, dataset_fn, options, keras_steps.start_reading
        )

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        stock = super()._reduce_to  # type: ignore[misc]
        value, destinations = read_on_each_device(self, value), as_destination(destinations)
        return collectives.reduce_to(self, stock, reduce_op, value, destinations, options)

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> Any:
        stock = super()._batch_reduce_to  # type: ignore[misc]
        pairs = [(read_on_each_device(self, x), as_destination(target)) for x, target in pairs]
        return collectives.batch_reduce_to(self, stock, reduce_op, pairs, options)

    def _use_merge_call(self: Any) -> bool:
        alone = distribute.only_device() is not None
        return not alone and super()._use_merge_call()  # type: ignore[misc]

    @added
    def _run_each_replica(self: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        """TensorFlow's way to run a step, in a thread for each replica, with our sharing."""
        if not tf.executing_eagerly():
            fn = autograph.converted(fn)
        exporting = distribute.is_exporting()
        callers_group = collectives.group_for_replicas(self)
        with self._sharing.run() as replica_scope:

            @autograph.unconverted
            def replica(*args: Any, **kwargs: Any) -> Any:
                distribute.inherit_export(exporting)
                if isinstance(self, _MirroredStrategy):
                    mix_in(tf.distribute.get_replica_context(), _Replica)
                creator = tf.variable_creator_scope(_specialize_builders)
                with callers_group(), replica_scope(distribute.replica_index()), creator:
                    return fn(*args, **kwargs)

            with _explaining_outside_optimizers():
                return super()._call_for_each_replica(replica, args, kwargs)  # type: ignore[misc]

    @added
    def _is_compiled_per_replica(self: Any, fn: Any) -> bool:
        """On GPUs, XLA compiles one function per replica, with the collectives inside."""
        types = {tf.DeviceSpec.from_string(device).device_type for device in self.worker_devices}
        return bool(fn._jit_compile) and types == {"GPU"}


class _MirroredStrategy:
    """For a StrategyExtended that mirrors its variables and has collectives, as well."""

    def _use_merge_call(self: Any) -> bool:
        return not nested.applies(self) and super()._use_merge_call()  # type: ignore[misc]

    def _replica_ctx_all_reduce(self: Any, reduce_op: Any, value: Any, options: Any = None) -> Any:
        if nested.applies(self):
            return nested.all_reduce(self, reduce_op, value, options)
        return super()._replica_ctx_all_reduce(reduce_op, value, options)  # type: ignore[misc]

    def _validate_colocate_with_variable(self: Any, variable: Any) -> None:
        if isinstance(variable, tf.Variable):
            variable_copies.require_trainable(self._container_strategy(), variable)
        else:
            super()._validate_colocate_with_variable(variable)  # type: ignore[misc]

    @autograph.unconverted
    def variable_created_in_scope(self: Any, v: Any) -> bool:
        """tf_keras asks this to learn whether it can train the variable."""
        callers = (
            x.f_globals.get("__name__", "") for x, _ in traceback.walk_stack(sys._getframe(1))
        )
        if not next((x for x in callers if ".autograph." not in x), "").startswith("tf_keras."):
            return super().variable_created_in_scope(v)  # type: ignore[misc]
        variable_copies.require_trainable(self._container_strategy(), v)
        return True

    def read_var(self, variable: Any) -> Any:
        if isinstance(variable, tf.distribute.DistributedValues):
            return super().read_var(variable)  # type: ignore[misc]
        return variable.read_value()

    def _update(self: Any, var: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        variable_copies.require_trainable(self._container_strategy(), var)
        is_for_one = one_device.is_tracing(self._container_strategy())
        index = 0 if is_for_one else distribute.only_device()
        if index is None and hasattr(type(var), "update"):  # A slot's view.
            return var.update(fn, args, kwargs, group)
        if index is None and isinstance(var, tf.distribute.DistributedValues):
            return super()._update(var, fn, args, kwargs, group)  # type: ignore[misc]
        args, kwargs = distribute.select(index or 0, (args, kwargs))
        result = fn(distribute.copy_on(index or 0, var), *args, **kwargs)
        result = None if result is var else result  # Callers would read it to wait for it.
        return result if group else [result]


class _Replica:
    """For the ReplicaContext of a strategy that mirrors its variables."""

    @autograph.unconverted
    def all_gather(self: Any, value: Any, axis: Any, options: Any = None) -> Any:
        if nested.applies(self.strategy.extended):
            return nested.all_gather(self, value, axis, options)
        return super().all_gather(self._distinct(value), axis, options)  # type: ignore[misc]

    @autograph.unconverted
    def all_reduce(self: Any, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return super().all_reduce(reduce_op, self._distinct(value), options)  # type: ignore[misc]

    @added
    @autograph.unconverted
    def _distinct(self, value: Any) -> Any:
        """If all replicas pass the same tensor object, TensorFlow counts it only once."""
        kinds = tf.Tensor, tf.IndexedSlices, VirtualVariable
        return tf.nest.map_structure(lambda x: tf.identity(x) if isinstance(x, kinds) else x, value)


class _FirstReplicaVariable:
    """For a mirrored variable whose aggregation is ONLY_FIRST_REPLICA."""

    def _update_replica(self: Any, update_fn: Any, value: Any, **kwargs: Any) -> Any:
        strategy = self.distribute_strategy
        if nested.applies(strategy.extended):
            copy = distribute.copy_on(distribute.replica_index(), self)
            return update_fn(copy, nested.first_replicas_value(value, self.dtype), **kwargs)
        # TensorFlow would give each worker the value of that worker's first replica.
        if distribute.has_several_workers(strategy):
            value = nested.first_replicas_value(value, self.dtype)
        return super()._update_replica(update_fn, value, **kwargs)  # type: ignore[misc]


def adopt_new_layer(layer: Any) -> None:
    """Specializes a Keras 3 layer or model, if it is being constructed in one of our scopes."""
    strategy = tf.distribute.get_strategy()
    if settings_of(strategy) is not None:
        from shared_vars import replica_steps  # These import Keras.
        from shared_vars.keras_steps.cluster_fit import saving

        replica_steps.adopt(layer)
        keras_steps.adopt_builder(strategy, layer)
        if isinstance(layer, sys.modules["keras"].Model):
            keras_steps.adopt(layer)
            compiling.keep_in_own_scope(layer)
            saving.adopt(layer)


@contextlib.contextmanager
def _explaining_outside_optimizers() -> Iterator[None]:
    """Rewords TensorFlow's errors for an optimizer that calls the default strategy in a replica."""
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        is_outside = "_DefaultDistributionStrategy" in text or "Must not nest tf.distribute" in text
        if not is_outside:
            raise
        raise RuntimeError(
            "An optimizer that was made outside the scope has one copy of 'iteration', which each "
            "replica of `strategy.run` would step, so make it in `strategy.scope()` or use "
            "`strategy.partition`."
        ) from error


def _report_run(strategy: Any, fn: Any) -> None:
    step, count = func_graphs.without_autograph(fn), len(strategy.extended.worker_devices)
    name = getattr(step, "__name__", type(step).__name__)
    run = tracing_report.TracedRun(name, count, count, "each replica runs it")
    tracing_report.record(strategy, run)


def _on_trace(concrete: Any) -> None:
    """Overrides the call of a function that a replica has traced with collectives or slots."""
    mirrored_variables.list_instead_of_copies(concrete)
    extended = tf.distribute.get_strategy().extended
    if isinstance(extended, _MirroredStrategy) and nested.has_collectives(extended, concrete):
        wrap_method(concrete, "_call_flat", nested.call_together)
    nested_uses.repeat_on_calls(concrete)


@autograph.unconverted
def _specialize_builders(next_creator: Any, **kwargs: Any) -> Any:
    """A replica's outermost creator. Later replicas' requests never reach `_create_variable`."""
    _adopt_builders(tf.distribute.get_strategy())
    return next_creator(**kwargs)


def _adopt_builders(strategy: Any) -> None:
    """Specializes the Keras 3 object for which `strategy` is about to make a variable."""
    builders = keras_owners.building()
    if not builders:
        return
    from shared_vars import optimizers, replica_steps  # These import Keras.
    from shared_vars.keras_steps import cluster_fit

    keras_steps.adopt_builder(strategy, builders[-1])
    optimizers.adopt(builders[-1], strategy)
    replica_steps.adopt(builders[-1])
    model = keras_owners.compiling() if getattr(builders[-1], "name", None) == "loss" else None
    if model is not None:
        compiling.take_model(strategy, model)
        keras_steps.adopt(model)
        cluster_fit.adopt(model)
