"""Refuses the variables of a Keras layer that was made in a tower's scope and builds after it.

No creator of the tower sees those variables, so the layer would get weights of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_owners, variable_makers
from shared_vars._tf.classes import unwrap_method, wrap_method
from shared_vars.sharing import creator, owners, sites
from shared_vars.sharing.mismatch import VariableMismatchError


def forbid(layer: Any) -> None:
    """From now on, the layer can make variables only where a tower's creator will share them."""
    if keras_owners.has_yet_to_build(layer):
        wrap_method(layer, "build", _build_once)


def _build_once(layer: Any, build: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    if any(map(creator.is_reusing, variable_makers.active_creators())):
        result = build(*args, **kw)
    else:
        result = _build_without_variables(layer, build, *args, **kw)
    unwrap_method(layer, "build", _build_once)
    return result


def _build_without_variables(
    layer: Any, build: Callable[..., Any], /, *args: Any, **kw: Any
) -> Any:
    error = VariableMismatchError(
        f"Layer '{layer.name}' was made in a tower's scope, but builds after that scope has "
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
    for inner in set(keras_owners.layers_in(layer)).difference(held):
        forbid(inner)
    return result
