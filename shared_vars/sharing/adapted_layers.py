"""Makes `adapt` on one tower's layer reach the layers of the other towers.

A layer such as Normalization keeps what it learns in variables, which towers share. But it computes
with copies of them, which its `finalize_state` takes at the end of `adapt` or of loading weights.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars._tf.classes import wrap_method
from shared_vars.sharing.index import Record

# For each such layer, all the layers that share its variables.
_sharers: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


def link(layer: Any, record: Record) -> None:
    """Notes that `layer` owns a stored variable. It does nothing for a layer that cannot adapt."""
    kind = type(layer)
    adapts = hasattr(kind, "adapt") and hasattr(kind, "finalize_state")
    # A vocabulary is kept in a table, which is no variable, so each tower has its own.
    if adapts and not hasattr(kind, "get_vocabulary") and layer not in _sharers:
        record.adaptable_owners.append(weakref.ref(layer))
        _sharers[layer] = record.adaptable_owners
        wrap_method(layer, "finalize_state", _finalize_in_every_tower)


def _finalize_in_every_tower(layer: Any, finalize_state: Callable[[], None]) -> None:
    finalize_state()
    if tf.executing_eagerly():  # In a trace, the others would keep tensors of this trace.
        for other in (ref() for ref in _sharers.get(layer, ())):
            if other is not None and other is not layer and other.built:
                type(other).finalize_state(other)
