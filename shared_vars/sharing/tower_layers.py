"""Finds the Keras layers that a tower makes, and gives each the checks that it needs.

Keras 3 shows each layer as it is constructed. tf_keras does not, but its models make counters as
they are constructed, so their layers are found through the owners of those variables.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from shared_vars._tf import keras_owners
from shared_vars.sharing import creator, late_builds, reuse


class TowerLayers:
    """The layers that are made under one creator. It keeps none of them alive."""

    def __init__(self, device_id: int) -> None:
        self._is_first = device_id == 0
        self._tf_keras_owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first_towers: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_constructed(self, layer: Any) -> None:
        """Takes a layer whose constructor may still be running."""
        reuse.require_vocabulary(layer)
        if not self._is_first:
            late_builds.forbid(layer)

    def note_owners(self, owners: Sequence[Any], storage: creator.Storage) -> None:
        """Takes the owners of a variable that the creator has returned, innermost first."""
        for owner in filter(keras_owners.is_tf_keras_layer, owners):
            if owner not in self._tf_keras_owners:
                self._tf_keras_owners.add(owner)
                self._first_towers = storage.index().tf_keras_owners
                if self._is_first:
                    self._first_towers.add(owner)
                if owner is owners[0] and keras_owners.is_tf_keras_model(owner):
                    # A creator from `make_fn` is not told when its scope ends.
                    reuse.before_first_build(owner, self.note_held)

    def note_end_of_scope(self) -> None:
        self.note_held(*self._tf_keras_owners)

    def note_held(self, *owners: Any) -> None:
        """Takes the layers that these owners of tf_keras hold by now."""
        held = _layers_in(owners)
        # A layer that the first tower holds too is one object, and shared wherever it builds.
        common = set() if self._is_first else _layers_in(self._first_towers)
        for layer in held - common:
            self.note_constructed(layer)


def _layers_in(owners: Iterable[Any]) -> set[Any]:
    return {layer for owner in owners for layer in keras_owners.layers_in(owner)}
