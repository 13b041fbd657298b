"""Lets a strategy use what was made outside its scope, and its scope outlive `clear_session`."""
# ruff: noqa: SLF001

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute
from shared_vars._tf.classes import unwrap_method, wrap_method
from shared_vars._tf.internals import context, distribute_lib
from shared_vars.settings import settings_of

# For each thread that is in a scope, the default graph when it was opened, and the strategy.
_open: dict[int, tuple[Any, Any]] = {}
_lock = threading.Lock()


def are_alike(one: Any, other: Any) -> bool:
    """Whether two strategies are the same, or are both ours and mirror on the same devices."""
    return one is other or (
        all(settings_of(x) and distribute.collective_ops(x.extended) for x in (one, other))
        and one.extended.worker_devices == other.extended.worker_devices
        and distribute.replica_count(one) == distribute.replica_count(other)
    )


def in_charge(strategy: Any) -> Any:
    """The strategy that is running, if it is like this one. Otherwise this one."""
    mode = distribute_lib._get_per_thread_mode()
    running = getattr(mode, "real_strategy", None) or mode.strategy
    return running if are_alike(running, strategy) else strategy


class ForgivingScope:
    """For what `strategy.scope()` returns."""

    def __enter__(self: Any) -> Any:
        strategy, running = self._context.strategy, tf.distribute.get_strategy()
        with contextlib.ExitStack() as stack:
            is_other = running is not strategy and tf.distribute.in_cross_replica_context()
            if is_other and are_alike(running, strategy):
                stack.enter_context(_outside_scope())
            super().__enter__()  # type: ignore[misc]
            stack.push(super().__exit__)  # type: ignore[misc]
            if threading.get_ident() not in _open and _is_at_top_level():
                stack.enter_context(_outliving_sessions(strategy))
            vars(self).setdefault("_exits", []).append(stack.pop_all())
        return strategy

    def __exit__(self: Any, *error: Any) -> None:
        self._exits.pop().__exit__(*error)


@contextlib.contextmanager
def _outside_scope() -> Iterator[None]:
    """Suspends the scope that is open, so that another can be."""
    graph = tf.compat.v1.get_default_graph()
    creators = graph._variable_creator_stack
    graph._variable_creator_stack = [
        x for x in creators if getattr(x[1], "__module__", None) != distribute_lib.__name__
    ]
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()
        graph._variable_creator_stack = creators


@contextlib.contextmanager
def _outliving_sessions(strategy: Any) -> Iterator[None]:
    """Keras's `clear_session` replaces the default graph, which is where open scopes are kept.

    It then clears the kernel cache, and that is the only call from which we can learn of it.
    """
    with _lock:
        _open[threading.get_ident()] = tf.compat.v1.get_default_graph(), strategy
        wrap_method(context.context(), "clear_kernel_cache", _clear_kernel_cache)
    try:
        yield
    finally:
        _keep_scopes()
        with _lock:
            del _open[threading.get_ident()]
            if not _open:
                unwrap_method(context.context(), "clear_kernel_cache", _clear_kernel_cache)


def _clear_kernel_cache(_: Any, clear: Any) -> None:
    clear()
    if threading.get_ident() in _open:
        _keep_scopes()


def _keep_scopes() -> None:
    (former, strategy), graph = _open[threading.get_ident()], tf.compat.v1.get_default_graph()
    if graph._thread_local is not former._thread_local and _is_at_top_level():
        graph._thread_local = former._thread_local
        strategy.scope()  # Keras has forgotten that the strategy wants to see new layers.


def _is_at_top_level() -> bool:
    return tf.executing_eagerly() and not tf.compat.v1.get_default_graph().building_function
