"""Reads and restores every variable that a concrete function holds, copy by copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import distribute, func_graphs, runtime


class State:
    """The variables of a function, as they are now.

    Args:
        concrete: The function.
        named: Keras variables, which are listed by their paths. If one is a view of packed
            storage, it is listed in place of that storage.
    """

    def __init__(self, concrete: Any, named: Sequence[Any]) -> None:
        handles = [x for x in concrete.captured_inputs if x.dtype == tf.resource]
        self._saved = []
        for handle in handles:
            address = runtime.address(handle)
            if address is not None:
                with tf.device(handle.device):
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=address.dtype)
                    self._saved.append((handle, tf.identity(value)))
        self._variables = {id(x.value): (x.path, x.value) for x in named}
        behind = {id(getattr(x.value, "storage", None)) for x in named}
        for handle, _ in self._saved:
            variable = func_graphs.variable_of(handle)
            variable = distribute.plain_variable_of(handle) if variable is None else variable
            if variable is not None and id(variable) not in behind:
                self._variables.setdefault(
                    id(variable), (variable.name.partition(":")[0], variable)
                )

    def values(self) -> list[tuple[str, Any]]:
        """Each variable's name and value. A mirrored one is listed once for each copy."""
        found = []
        for name, variable in self._variables.values():
            is_mirrored = variable.synchronization != tf.VariableSynchronization.ON_READ
            copies = getattr(variable, "values", [variable]) if is_mirrored else [variable]
            found += [(name, np.asarray(tf.convert_to_tensor(x))) for x in copies]
        return found

    def restore(self) -> None:
        for handle, value in self._saved:
            with tf.device(handle.device):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)
