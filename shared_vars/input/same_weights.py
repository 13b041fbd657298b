"""Gives every worker the chief's weights when one of Keras's loops starts to read its data.

That is the one moment at which a strategy sees every model: compiled or not, Keras 3's or
tf_keras's. Keras 3's `fit` has a callback for it, which also hands over the epoch.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from shared_vars._tf import keras_fit
from shared_vars._tf.classes import mix_in
from shared_vars.workers import state
from shared_vars.workers.peers import Peers


def before_reading(distributed: Any, peers: Peers | None) -> Any:
    """The same distributed dataset."""
    if peers is not None and hasattr(distributed, "_iterate"):
        mix_in(distributed, _Dataset)
        distributed.shared_vars_peers = peers
    return distributed


class _Dataset(Iterable[Any]):
    def _iterate(self: Any, *args: Any, **kwargs: Any) -> Any:
        for loop in keras_fit.running_loops()[-1:]:  # Validation has the weights of its `fit`.
            has_callback = loop.name == "fit" and not loop.is_tf_keras
            if not has_callback and loop.model.built and loop.is_new():
                slots = keras_fit.optimizer_variables(loop.model) if loop.name == "fit" else ()
                state.take_chiefs(self.shared_vars_peers, [*loop.model.variables, *slots], None)
        return super()._iterate(*args, **kwargs)  # type: ignore[misc]
