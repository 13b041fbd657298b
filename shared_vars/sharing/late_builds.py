"""Refuses the variables of a Keras layer that was made in a tower's scope and builds after it.

No creator of the tower sees those variables, so the layer would get weights of its own.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_owners, variable_makers
from shared_vars._tf.classes import wrap_method
from shared_vars.sharing import creator, owners, sites
from shared_vars.sharing.mismatch import VariableMismatchError


class NewLayers:
    """Collects the Keras layers that are made in one scope, and keeps none of them alive.

    Keras 3 shows each layer as it is constructed. tf_keras does not, but its models make counters
    as they are constructed, so their layers are found through the owners of those variables.
    """

    def __init__(self) -> None:
        self._constructed: list[weakref.ref[Any]] = []
        self._tf_keras_owners: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        with keras_owners.on_new_layer(lambda x: self._constructed.append(weakref.ref(x))):
            yield

    def note_owners(self, found: Sequence[owners.Owner]) -> None:
        values = (owner.value for owner in found)
        self._tf_keras_owners.update(filter(keras_owners.is_tf_keras_layer, values))

    def unbuilt(self) -> list[Any]:
        layers = {id(layer): layer for layer in (ref() for ref in self._constructed)}
        for owner in self._tf_keras_owners:
            layers.update((id(layer), layer) for layer in keras_owners.layers_in(owner))
        return [layer for layer in layers.values() if keras_owners.has_yet_to_build(layer)]


def forbid(layers: Iterable[Any], but: Collection[Any]) -> None:
    """From now on, these layers can make variables only where a tower's creator will share them."""
    exempt = set(map(id, but))
    for layer in layers:
        if id(layer) not in exempt and keras_owners.has_yet_to_build(layer):
            wrap_method(layer, "build", _build_shared_or_refuse)


def _build_shared_or_refuse(layer: Any, build: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    if any(map(creator.is_reusing, variable_makers.active_creators())):
        return build(*args, **kw)
    error = VariableMismatchError(
        f"Layer '{layer.name}' was made in a tower's store.scope, but builds after that scope has "
        "ended, so its variables would not be shared. Build each tower inside its scope: give the "
        "model an Input, call it once, or enter the scope again for its first call."
    )

    # A layer that it already holds has this check of its own, or else belongs to no one tower.
    held = [inner for inner in keras_owners.layers_in(layer) if inner is not layer]

    def refuse(next_creator: creator.Creator, **arguments: Any) -> Any:
        running = owners.on_stack(list(sites.stack()))
        if any(owner.value is inner for owner in running for inner in held):
            return next_creator(**arguments)
        raise error

    earlier = variable_makers.deferred_variables()
    with tf.variable_creator_scope(refuse):
        result = build(*args, **kw)
    # In a symbolic call, Keras 3 puts off making variables, so no creator has seen them yet.
    deferred = set(map(id, variable_makers.deferred_variables())) - set(map(id, earlier))
    if deferred and deferred - {id(variable) for inner in held for variable in inner.variables}:
        variable_makers.fail_deferred_variables(error)
        raise error
    forbid(keras_owners.layers_in(layer), but=held)
    return result
