"""Runs a model's `generate` on all replicas. Keras Hub's models are known by their methods."""

from __future__ import annotations

from typing import Any

from shared_vars._tf import distribute
from shared_vars._tf.classes import wrap_method
from shared_vars.settings import settings_of


def adopt(model: Any) -> None:
    """For any Keras model under one of our strategies."""
    if hasattr(type(model), "make_generate_function") and hasattr(type(model), "generate_step"):
        wrap_method(model, "make_generate_function", _make_generate_function)


def _make_generate_function(model: Any, make: Any) -> Any:
    if model.generate_function is not None or model.run_eagerly:
        return make()
    strategy = model.distribute_strategy
    # A program may generate on one worker alone, which would wait for the others for ever.
    is_alone = settings_of(strategy) is not None and not distribute.has_several_workers(strategy)
    if is_alone and distribute.replica_count(strategy) > 1:
        step = strategy.partition(model.generate_step, jit_compile=bool(model.jit_compile))
        model.generate_function = step
    return make()
