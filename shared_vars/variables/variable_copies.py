# ruff: noqa: SLF001
"""Finds the copies behind the many kinds of variable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute
from shared_vars.variables import scopes
from shared_vars.variables.virtual import VirtualVariable


def strategy_of(variable: Any) -> Any:
    """The strategy that mirrors a `tf.Variable`, or None."""
    if isinstance(variable := unwrapped(variable), VirtualVariable):
        return variable.strategy
    storage = _storage(variable)
    mirrored = isinstance(storage, tf.distribute.DistributedValues)
    return storage.distribute_strategy if mirrored else None


def is_from_outside(strategy: Any, variable: Any) -> bool:
    """Whether it is a `tf.Variable` with one copy, where this strategy would have mirrored it."""
    is_plain = isinstance(variable, tf.Variable) and strategy_of(variable) is None
    return is_plain and distribute.collective_ops(strategy.extended) is not None


def weights_from_outside(strategy: Any, captured: Sequence[Any]) -> tuple[str, ...]:
    """The names of the trainable variables with one copy whose handles a graph captures."""
    found = map(distribute.plain_variable_of, captured)
    plain = (x for x in found if x is not None and x.trainable and x._distribute_strategy is None)
    return tuple(x.name for x in plain if is_from_outside(strategy, x))


def require_trainable(strategy: Any, variable: Any) -> None:
    """Raises a ValueError if a `tf.Variable` has copies that `strategy` could not keep equal."""
    owner = None if variable is None else strategy_of(variable)
    if owner is not None and not scopes.are_alike(owner, strategy):
        raise ValueError(
            f"'{variable.name}' belongs to a strategy that is not ours or has other devices, so "
            "make or load its model again in the scope of the strategy that is to train it."
        )


def read_copies(variable: Any) -> list[tuple[str, Any]]:
    """The device and the array of each copy of a `tf.Variable` that this process holds."""
    strategy, storage = strategy_of(variable), _storage(variable)
    if not isinstance(storage, tf.distribute.DistributedValues):
        return [(storage.device, variable.numpy())]
    copies = storage.values
    if isinstance(variable, VirtualVariable):
        # Inside `update`, a view reads the copy that is being updated.
        tensors = strategy.extended.update(storage, lambda _: variable.read(), group=False)
    else:
        tensors = copies
    return [(copy.device, tensor.numpy()) for copy, tensor in zip(copies, tensors)]


def as_destination(target: Any) -> Any:
    """Where a reduction for `target` goes. A view that has no copies needs it on one device."""
    if not isinstance(target, VirtualVariable):
        return target
    storage = _storage(target)
    return storage if isinstance(storage, tf.distribute.DistributedValues) else target.device


def read_on_each_device(extended: Any, value: Any) -> Any:
    """For a view, what each replica would read of it. Any other value is returned as it is."""
    if not isinstance(value, VirtualVariable):
        return value
    tensors = []
    for index in range(len(extended.worker_devices)):
        with distribute.as_device(extended._container_strategy(), index):
            tensors.append(tf.identity(value.read()))
    return distribute.per_replica(tensors) if len(tensors) > 1 else tensors[0]


def unwrapped(variable: Any) -> Any:
    """The variable inside one of tf_keras's mixed-precision wrappers, or else the argument."""
    is_variable = isinstance(variable, tf.Variable)
    return vars(variable).get("_variable", variable) if is_variable else variable


def _storage(variable: Any) -> Any:
    """The real variable behind any wrappers and views."""
    variable = unwrapped(variable)
    return _storage(variable.storage) if isinstance(variable, VirtualVariable) else variable
