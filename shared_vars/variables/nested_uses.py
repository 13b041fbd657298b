"""Remembers what the functions, conds and loops inside a replica do with a variable.

A function's Python runs only while it is traced. Whatever must be checked or done before each use
of the variable is therefore kept with the trace, and repeated before each call of it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from shared_vars._tf import replica_threads
from shared_vars._tf.classes import wrap_method

Preparation = Callable[[], None]
# By graph, its preparations, as the keys of a dict, which keeps their order.
_RECORDED: weakref.WeakKeyDictionary[Any, dict[Preparation, None]] = weakref.WeakKeyDictionary()


def record(prepare: Preparation) -> None:
    """Has `prepare` called before each later call of the functions that the replica is tracing."""
    for graph in replica_threads.nested_graphs():
        _RECORDED.setdefault(graph, {})[prepare] = None


def is_recorded_in_this_loop(prepare: Preparation) -> bool:
    """Whether a loop that the replica is tracing has `prepare` earlier in its body."""
    loops = filter(replica_threads.is_loop_body, replica_threads.nested_graphs())
    return any(prepare in _recorded(loop) for loop in loops)


def repeat_on_calls(concrete: Any) -> None:
    """For a function that has just been traced."""
    if _recorded(concrete.graph):
        wrap_method(concrete, "_call_flat", _prepare_and_call)


def _prepare_and_call(concrete: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    if replica_threads.current_run() is not None:
        for prepare in _recorded(concrete.graph):
            prepare()
    return call(*args, **kwargs)


def _recorded(graph: Any) -> list[Preparation]:
    return list(_RECORDED.get(graph, ()))
