"""Runs a tf.function that is given to `strategy.run`."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distribute, function_calls
from shared_vars._tf.collective_internals import PerReplica


class TracedRuns:
    """For each such function, one like it that holds all replicas, as `merge_call` needs.

    TensorFlow's own would bypass our overrides, and keep the function and the strategy alive.
    """

    def __init__(self) -> None:
        self._runs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedRuns:
        return TracedRuns()  # A copied strategy traces its own.

    def call(self, call_each_replica: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        """What `strategy.run(fn, args, kwargs)` returns.

        `call_each_replica(fn, args, kwargs)` does that for a Python function.
        """
        signature = fn.input_signature
        if signature is not None:
            args, kwargs = function_calls.signature_arguments(fn, args, kwargs), {}
            signature = _distributed_signature(signature, args)
        runs, key = self._runs.setdefault(fn, {}), tuple(tf.nest.flatten(signature))
        if key not in runs:
            weak_fn = weakref.ref(fn)

            @autograph.unconverted
            def run(*args: Any, **kwargs: Any) -> Any:
                original: Any = weak_fn()
                return call_each_replica(original.python_function, args, kwargs)

            runs.setdefault(key, function_calls.clone(fn, run, signature))
        return runs[key](*args, **kwargs)


def _distributed_signature(signature: Any, args: Any) -> Any:
    """A signature describes one replica's arguments. This one describes those of all."""

    def widen(spec: Any, value: Any) -> Any:
        if isinstance(value, PerReplica) and spec.value_type is not PerReplica:
            return distribute.per_replica_spec(spec, len(value.values))
        return spec

    return tf.__internal__.nest.map_structure_up_to(
        signature, widen, signature, args, check_types=False
    )
