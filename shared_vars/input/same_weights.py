"""Gives every worker the chief's weights when one of Keras's loops starts to read its data.

That is the one moment at which a strategy sees every model: compiled or not, Keras 3's or
tf_keras's. Keras 3's `fit` has a callback for it, which also hands over the epoch.
"""

from __future__ import annotations

import weakref
from typing import Any

from shared_vars._tf import keras_fit
from shared_vars.workers import model_state
from shared_vars.workers.peers import peers_of

# The epoch iterators of the loops that have taken the chief's weights.
_started: weakref.WeakSet[Any] = weakref.WeakSet()


def take_chiefs_once(strategy: Any) -> None:
    """For each new iterator over one of the strategy's datasets. Only a loop's first one counts."""
    peers = peers_of(strategy)
    if peers is None:
        return
    for loop in keras_fit.running_loops()[-1:]:  # Validation has the weights of its `fit`.
        has_callback = loop.name == "fit" and not loop.is_tf_keras
        if not has_callback and loop.epochs is not None and loop.epochs not in _started:
            _started.add(loop.epochs)
            slots = keras_fit.optimizer_variables(loop.model) if loop.name == "fit" else []
            model_state.take_chiefs(peers, loop.model, slots)
