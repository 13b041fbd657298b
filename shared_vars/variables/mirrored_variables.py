"""Makes a mirrored variable convert to a number, and be exported once, as a plain one is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, func_graphs
from shared_vars._tf.classes import added, mix_in


def specialize(variable: Any) -> None:
    """For each variable that one of our strategies makes."""
    if isinstance(variable, tf.distribute.DistributedValues):
        mix_in(variable, _Mirrored)


def list_instead_of_copies(concrete: Any) -> None:
    """Makes a function that was traced outside the replicas list our variables, not their copies.

    Keras's export saves both a model's variables and those that its functions list. TensorFlow
    takes a copy for another variable, and would store each weight twice.
    """
    if distribute.in_replica_of(tf.distribute.get_strategy()):
        return
    captured = map(func_graphs.variable_of, concrete.graph.external_captures)
    if any(isinstance(variable, _Mirrored) for variable in captured):
        mix_in(concrete, _ListsMirroredVariables)


class _Mirrored:
    """For a DistributedVariable."""

    @added
    def __int__(self: Any) -> int:
        return int(self.numpy())

    @added
    def __float__(self: Any) -> float:
        return float(self.numpy())

    @added
    def __complex__(self: Any) -> complex:
        return complex(self.numpy())


class _ListsMirroredVariables:
    """For a ConcreteFunction."""

    @property
    def variables(self) -> tuple[Any, ...]:
        return _each_once(super().variables)  # type: ignore[misc]

    @property
    def trainable_variables(self) -> tuple[Any, ...]:
        return _each_once(super().trainable_variables)  # type: ignore[misc]


def _each_once(copies: Iterable[Any]) -> tuple[Any, ...]:
    return tuple({id(each): each for each in map(_mirrored_or_self, copies)}.values())


def _mirrored_or_self(variable: Any) -> Any:
    container = func_graphs.container_of(variable)
    return container if isinstance(container, _Mirrored) else variable
