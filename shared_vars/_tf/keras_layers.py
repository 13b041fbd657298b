"""Private parts of Keras 3's layers and metrics. Importing this imports Keras."""

from __future__ import annotations

from typing import Any

from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

__all__ = ["in_stateless_scope", "in_symbolic_scope"]


def seed_generators(layer: Any) -> list[Any]:
    """The layer's own seed generators."""
    return layer._seed_generators


def inner_metrics(metric: Any) -> list[Any]:
    """The metrics that a metric holds."""
    return [*metric._metrics, *getattr(metric, "metrics", ())]


def reduction_axes(normalization: Any) -> list[int]:
    """The axes over which a BatchNormalization takes its moments."""
    return list(normalization._reduction_axes)


def set_global_seed_generator(generator: Any) -> None:
    """Sets what this thread draws from when a random op of Keras is given no seed."""
    global_state.set_global_attribute("global_seed_generator", generator)
