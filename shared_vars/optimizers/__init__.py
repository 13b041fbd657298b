"""An optimizer's step on many devices: a plan, a reduction and an update."""

from __future__ import annotations

from typing import Any

import keras

from shared_vars._tf import distribute, keras_optimizers
from shared_vars.optimizers import packer, storage, wrappers
from shared_vars.settings import settings_of


def adopt(builder: Any, strategy: Any) -> None:
    """Takes over the steps of `builder`, if it is a Keras 3 optimizer that is being made."""
    settings = settings_of(strategy)
    if settings is None or not isinstance(builder, keras.optimizers.Optimizer):
        return
    off = None if settings.pack else "the strategy has pack=False"
    if distribute.in_replica_of(strategy):
        off = "it was made inside a replica, so each replica has its own"
    if distribute.is_default(keras_optimizers.strategy_of(builder)):
        off = "it was made outside the strategy's scope"
    if settings.pack or settings.like_one_device:
        wrappers.install(builder, off)


def adopt_from_outside(optimizer: Any, strategy: Any) -> None:
    """Makes an optimizer from outside every scope the strategy's, unless it is built already.

    Until then it has only a counter and a learning rate, and no step can have been traced.
    """
    if optimizer.built:
        return
    for inner in keras_optimizers.inner_optimizers(optimizer):
        adopt_from_outside(inner, strategy)
    if distribute.is_default(keras_optimizers.strategy_of(optimizer)):
        keras_optimizers.set_strategy(optimizer, strategy)
        packer.outside_traces(lambda: storage.mirror(optimizer, keras_optimizers.state(optimizer)))
        adopt(optimizer, strategy)
