"""Keeps the workers' copies equal after an update with a sparse gradient on GPUs.

A GPU adds repeated rows up in no fixed order, so each worker's update rounds in its own way. All
workers therefore take the chief's values of what such an update can have changed differently.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, function_calls
from shared_vars._tf.keras_optimizers import backing
from shared_vars.optimizers import reasons
from shared_vars.optimizers.reduction import Recipient
from shared_vars.partition.mesh import Mesh


def take_from_chief(
    strategy: Any, optimizer: Any, recipients: Sequence[Recipient], sums: Sequence[Any]
) -> None:
    """Call after the owners' updates, and before they send the new values to other devices."""
    mesh = Mesh(strategy)
    if mesh.workers == 1 or mesh.device_type != "GPU":
        return
    places = []
    for recipient, gradient in zip(recipients, sums):
        if isinstance(gradient, tf.IndexedSlices):
            store = recipient.store
            slots = [backing(x) for x in store.slots.values() if x is not None]
            # Under any other rule, such as one that takes a norm, each row affects all others.
            by_rows = not store.unit.is_bucket and store.target.constraint is None
            by_rows = by_rows and reasons.elementwise_reason(optimizer, store.target, slots) is None
            rows = gradient.indices if by_rows else None
            places += [(store.unit.owner or 0, x, rows) for x in (backing(store.target), *slots)]
    own = []
    for owner, variable, rows in places:
        with distribute.as_device(strategy, owner):
            own.append(
                tf.convert_to_tensor(variable) if rows is None else tf.gather(variable, rows)
            )
    if own and tf.executing_eagerly():
        chiefs = function_calls.run_traced(lambda: mesh.from_chief(own))
    else:
        chiefs = mesh.from_chief(own)
    for (owner, variable, rows), value in zip(places, chiefs):
        with distribute.as_device(strategy, owner):
            if rows is None:
                variable.assign(value)
            else:
                variable.scatter_update(tf.IndexedSlices(value, rows))
