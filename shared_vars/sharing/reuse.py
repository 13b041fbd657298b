# ruff: noqa: SLF001
"""Overrides private methods of the variables, graphs and layers that towers use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shared_vars._tf import variable_makers
from shared_vars._tf.classes import unwrap_method, wrap_method
from shared_vars.sharing.mismatch import VariableMismatchError

_LOSSES = tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES


def treat_as_reused(variable: Any) -> None:
    """Keeps TF1's `get_variable` from treating a variable that a later tower gets as a new one.

    Once the creator has returned, it names the whole that a partition belongs to, and adds the
    regularizer's loss to the graph. With `reuse=True` it does neither, and towers get the same.
    """
    if getattr(variable, "_save_slice_info", None) is not None:
        wrap_method(variable, "_set_save_slice_info", _keep_first_slice)
    graph = tf.compat.v1.get_default_graph()
    if graph.get_collection(_LOSSES):  # A graph has no `vars()`, which `wrap_method` needs.
        graph.add_to_collection = functools.partial(_add_each_loss_once, graph)


def _keep_first_slice(variable: Any, _: Callable[[Any], None], wanted: Any) -> None:
    first = variable._save_slice_info
    if wanted.spec != first.spec:
        raise VariableMismatchError(
            f"A tower asked for the part of '{wanted.full_name}' at {wanted.var_offset} of "
            f"{wanted.full_shape}, but the first device made the part of '{first.full_name}' at "
            f"{first.var_offset} of {first.full_shape}. "
            "Every tower must use the same shape and the same partitioner."
        )


def _add_each_loss_once(graph: Any, name: str, value: Any) -> None:
    variable = variable_makers.regularized_variable(value) if name == _LOSSES else None
    if variable is not None:
        regularized = map(variable_makers.regularized_variable, graph.get_collection(_LOSSES))
        if any(other is variable for other in regularized):
            return
    type(graph).add_to_collection(graph, name, value)


def before_first_build(model: Any, callback: Callable[[Any], None]) -> None:
    """Calls `callback(model)` when a model of tf_keras is first built, by a call or by `build`."""
    names = ("_maybe_build", "build")

    def notify(model: Any, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for name in names:
            unwrap_method(model, name, notify)
        callback(model)
        return build(*args, **kwargs)

    for name in names:
        wrap_method(model, name, notify)


def require_vocabulary(layer: Any) -> None:
    """Makes a lookup layer say why it has no vocabulary. It does nothing for other layers.

    TextVectorization and FeatureSpace hold such layers.
    """
    if hasattr(type(layer), "_ensure_known_vocab_size"):
        wrap_method(layer, "_ensure_known_vocab_size", _refuse_without_vocabulary)


def _refuse_without_vocabulary(layer: Any, check: Callable[[], None]) -> None:
    if layer._frozen_vocab_size is None:
        raise VariableMismatchError(
            f"Layer '{layer.name}' was made in a tower's scope, and has no vocabulary. A "
            "vocabulary is not a variable, so `adapt` on one tower's layer does not reach the "
            "others. Make the layer once, before the towers, and use it in all of them."
        )
    check()
