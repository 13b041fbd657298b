"""Makes the copies of mirrored variables equal again after a step has stopped half-way.

When an op fails on one device, TensorFlow cancels the others wherever they are, so some copies have
been written and some have not. All then take the first one's value. A step that succeeds pays
nothing for this.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute
from shared_vars._tf.classes import wrap_method

# Names a graph's collection of the variables that it writes. Each is the list of its copies.
_WRITTEN = object()
_DISTRIBUTED_VARIABLE = {tf.Variable, tf.distribute.DistributedValues}


def guard(variables: Iterable[Any]) -> None:
    """The function that is being traced writes these mirrored variables. So do its callers."""
    distribute.watch_traces(_on_trace)
    _written(tf.compat.v1.get_default_graph()).extend(x.values for x in variables)


def _written(graph: Any) -> list[Any]:
    return graph.get_collection_ref(_WRITTEN)


def _on_trace(concrete: Any) -> None:
    if concrete.graph.get_collection(_WRITTEN):
        wrap_method(concrete, "_call_flat", _call)


def _call(concrete: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly():
        _written(tf.compat.v1.get_default_graph()).extend(_written(concrete.graph))
        return call(*args, **kwargs)
    try:
        return call(*args, **kwargs)
    except BaseException:
        _take_first(_written(concrete.graph))
        raise


@contextlib.contextmanager
def guard_eager_step(strategy: Any) -> Iterator[None]:
    """An eager step writes one copy after another, and Ctrl-C can come between two of them."""
    try:
        yield
    except KeyboardInterrupt:
        # Nothing records what an eager step writes, so this looks for all of the variables.
        found = (x for x in gc.get_objects() if _DISTRIBUTED_VARIABLE.issubset(type(x).__mro__))
        _take_first(
            x.values
            for x in found
            if getattr(x, "distribute_strategy", None) is strategy
            and x.synchronization != tf.VariableSynchronization.ON_READ
        )
        raise


def _take_first(variables: Iterable[Any]) -> None:
    for first, *others in {id(copies[0]): copies for copies in variables}.values():
        value = tf.raw_ops.ReadVariableOp(resource=first.handle, dtype=first.dtype)
        for other in others:
            tf.raw_ops.AssignVariableOp(resource=other.handle, value=value)
